"""`redline selftest --gpus N`: check the links between GPUs, and write them down for `plan`."""

import json
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

import msgspec

from redline import __version__
from redline.engine.executor.messages import LinkResults
from redline.engine.probe import gpu_wiring, probe_hardware
from redline.engine.selftest.machine import Slot, advise, free_shm, read_slot
from redline.engine.selftest.ranks import LinkError, check_links
from redline.lab.io.output import check_writable, write_whole
from redline.lab.io.tables import Section, Table, figure, print_note, print_result, value_text
from redline.spec.cost.memory import size_text
from redline.spec.errors import EngineError, SettingError
from redline.spec.parallel import MAX_GPUS
from redline.spec.settings.validation import validate

_HIDDEN = 6144  # the all-reduces are timed at GLM-5's hidden size


def check_machine(args: Namespace) -> int:
    if not 2 <= args.gpus <= MAX_GPUS:
        raise SettingError(f"--gpus must be from 2 to {MAX_GPUS}; leave it out to check one GPU")
    if args.output:
        check_writable(args.output)
    devices, slots = _devices(args)
    shm = free_shm()
    advice, results, failure = list(advise(slots, shm)), None, None
    print_note(f"Starting {args.gpus} ranks.")
    try:
        try:
            results = check_links(devices, _HIDDEN, peer_access=True)
        except LinkError as error:
            if not any(slot.peers for slot in slots):
                raise
            print_note(f"{error}. Trying again without peer-to-peer access.")
            failure = f"With peer-to-peer access, {error}"
            results = check_links(devices, _HIDDEN, peer_access=False)
            advice.insert(0, "Set NCCL_P2P_DISABLE=1, or each start first waits for that to fail.")
    except EngineError as error:
        failure = str(error)
    document: dict[str, Any] = {"format_version": 1, "version": __version__, "ranks": args.gpus}
    if results:
        advice += filter(None, [results.warning])
        broken = (f"{one.name}: {one.problem}" for one in results.backends if one.is_broken)
        failure = failure or next(broken, None)
        document |= _link(results)
    document |= {"passed": not failure, "failure": failure, "advice": advice}
    document |= {"gpus": [slot._asdict() for slot in slots], "free_shm_bytes": shm}
    print_result(args.json, document, _sections(document, slots, results))
    if args.output and results:
        write_whole(args.output, json.dumps(document, indent=2) + "\n")
        print_note(f"Wrote {args.output}, for `redline plan --link`.")
    return 1 if failure else 0


def _devices(args: Namespace) -> tuple[list[str], list[Slot]]:
    if args.device == "cpu":
        return ["cpu"] * args.gpus, []
    step = 1 if args.gpu_id_step is None else args.gpu_id_step
    validate({"base_gpu_id": args.base_gpu_id, "gpu_id_step": step})
    indices = [args.base_gpu_id + step * rank for rank in range(args.gpus)]
    if obstacle := next(filter(None, map(probe_hardware(gpus=True).gpu_obstacle, indices)), None):
        raise SettingError(obstacle)
    wiring = gpu_wiring(sorted(set(indices)))
    return [f"cuda:{index}" for index in indices], [read_slot(*each) for each in wiring]


def _link(results: LinkResults) -> dict[str, Any]:
    """Returns the link file's figures.

    Only NCCL's latency is measured alone. A faster back end gets that latency, less the time that
    it saves in a whole all-reduce of one token.
    """
    times = {one.name: one.microseconds.get(1, 0) for one in results.backends}
    saved = times[results.backends[0].name] - times[results.backend]
    return {
        "backend": results.backend,
        "link_gb_s": results.all_gather_gb_s,
        "link_latency_us": max(results.latency_us - saved, 1),
        "all_to_all_gb_s": results.all_to_all_gb_s,
        "hidden": _HIDDEN,
        "backends": msgspec.to_builtins(results.backends, str_keys=True),
    }


def _sections(
    document: dict[str, Any], slots: list[Slot], results: LinkResults | None
) -> Iterator[Section]:
    verdict = document["failure"] or f"A server would use {document['backend']} for small sums"
    yield Section("Passed" if document["passed"] else "Failed", [f"{verdict}."])
    yield Section("What to change", document["advice"] or ["Nothing was found."])
    if results:
        sizes = list(results.backends[0].microseconds)
        rows = [
            [one.name, *(figure(one.microseconds.get(n)) for n in sizes), one.problem or "right"]
            for one in results.backends
        ]
        header = ["Back end", *(f"us for {n}" for n in sizes), "Bits"]
        rates = (
            f"An exchange by {results.backends[0].name} takes {figure(results.latency_us)} us. A "
            f"rank sends {figure(results.all_gather_gb_s)} GB/s in a large all-gather, and "
            f"{figure(results.all_to_all_gb_s)} in an all-to-all."
        )
        table = Table(header, rows, frozenset(range(1, len(sizes) + 1)))
        yield Section(f"All-reduce with its norm, by tokens of width {_HIDDEN}", [table, rates])
    header = ["GPU", "Address", "Peers", "Lanes", "Most lanes", "NUMA node", "Root port", "IOMMU"]
    shm = f"/dev/shm has {size_text(document['free_shm_bytes'])} free."
    yield Section("Machine", [Table(header, [list(map(value_text, one)) for one in slots]), shm])
