"""Formats a plan as sections for a terminal."""

from collections.abc import Iterator
from typing import Any

from redline.lab.io.tables import Section, Table, counted, figure
from redline.spec.cost.memory import size_text
from redline.spec.settings.origins import describe_differences

_MOST_LAYOUTS = 10
_Plan = dict[str, Any]


def plan_sections(plan: _Plan) -> Iterator[Section]:
    where = f"{plan['gpus']} x {plan['gpu']}" if plan["gpu"] else "this machine's CPU"
    if plan["gpus"] > 1:
        where += f" ({plan['layout']['name']}{' over ' + plan['link'] if plan['link'] else ''})"
    verdict = "fits" if plan["fits"] else "does not fit"
    yield Section(f"{plan['model']} {verdict} on {where}", _outline(plan))
    yield _layouts(plan)
    yield _memory(plan)
    if plan["fits"]:
        yield _capacity(plan)
        yield _conversations(plan)
        yield _floors(plan)
        changed = describe_differences(plan["settings"])
        yield Section("Not as asked", [f"{line}." for line in changed])
    yield _alternatives(plan)
    rows = [
        [one["name"], f"{one['value']:,g}", one["unit"], one["basis"]] for one in plan["inputs"]
    ]
    yield Section("Inputs", [Table([""] * 4, rows, frozenset({1}))])
    if plan["fits"]:
        yield Section("Launch", [f"$ {plan['launch']}", *_obstacles(plan)])


def _outline(plan: _Plan) -> list[str]:
    sizes = plan["checkpoint_bytes"]
    names = {"mtp": "MTP head", "vision": "vision", "table": "n-gram table in host memory"}
    parts = [f"{name} {sizes[key] / 1e9:.1f} GB" for key, name in names.items() if sizes.get(key)]
    formats = ", ".join(f"{part} {name}" for part, name in plan["formats"].items() if name)
    size = f"The checkpoint takes {sizes['total'] / 1e9:,.1f} GB"
    return [
        f"{plan['family']}: {formats}.",
        f"{size} ({', '.join(parts)})." if parts else f"{size}.",
        "" if plan["fits"] else f"On each device, {plan['reason']}.",
    ]


def _obstacles(plan: _Plan) -> Iterator[str]:
    if plan["obstacles"]:
        yield f"Redline cannot launch this today: {'; '.join(plan['obstacles'])}."
    if plan["gpus"] > 1:
        yield "This is a projection: no layout has been timed on several GPUs."


def _memory(plan: _Plan) -> Section:
    notes = {
        "weights": f"counted from the {plan['weights_from']}",
        "pages": f"{plan['cache_bytes_per_token']:,} bytes a token",
        "state": f"{size_text(plan['state_bytes_per_request'])} a request, in the cache's pages",
        "workspace": "the largest step's buffers",
        "vision": "the tower, with its largest image; --language-only leaves it out",
        "collectives": "an estimate",
    }
    rows = [[use, size_text(n), notes.get(use, "")] for use, n in plan["memory"].items() if n]
    free = f"of {size_text(plan['free_bytes_per_gpu'])} free"
    rows.append(["total", size_text(plan["total_bytes_per_gpu"]), free])
    return Section(
        f"Memory{' per GPU' * bool(plan['gpu'])}", [Table([""] * 3, rows, frozenset({1}))]
    )


def _capacity(plan: _Plan) -> Section:
    caches = f", over {plan['caches']} DP ranks" * (plan["caches"] > 1)
    rows = [[f"{n:,}" for n in one.values()] for one in plan["requests_held"]]
    return Section(
        "Capacity",
        [
            f"{plan['max_total_tokens']:,} tokens and "
            f"{counted(plan['max_running_requests'], 'running request')}{caches}.",
            f"Limited by {plan['limited_by']}: {plan['reason']}.",
            Table(["Request tokens", "Requests held", "Run at once"], rows, frozenset(range(3))),
        ],
    )


def _conversations(plan: _Plan) -> Section:
    def cells(counts: dict[str, int | None]) -> list[str]:
        sizes = plan["tier_tokens"]
        return [
            "?" if n is None else f"{counts[tier]:,}" if n else "off" for tier, n in sizes.items()
        ]

    rows = [[f"{one['tokens']:,} tokens", *cells(one)] for one in plan["conversations_held"]]
    rows.append(["tokens in all", *cells(plan["tier_tokens"])])
    note = ""
    if plan["tier_tokens"]["host"] is None:
        note = "The host's cache follows its memory; give --host-memory or --hicache-size."
    elif plan["tier_tokens"]["host"]:
        note = "The device and the host hold mostly different conversations."
        note += " The disk has copies of theirs." * bool(plan["tier_tokens"]["disk"])
    state = ", state included" * bool(plan["state_bytes_per_request"])
    table = Table(["", "Device", "Host", "Disk"], rows, frozenset(range(4)))
    return Section(f"Conversations that each tier holds{state}", [table, note])


def _floors(plan: _Plan) -> Section:
    if not plan["floors"]:
        why = "No request of this length fits; lower --request-tokens."
        if not any(one["name"] == "memory bandwidth" for one in plan["inputs"]):
            why = "This device's ceilings are not known; name a card or a file with --gpu."
        return Section("Floor", [why])
    times = "step_ms", "tokens_per_s", "tokens_per_expert", "bytes_ms", "arithmetic_ms", "links_ms"
    rows = [
        [
            f"{one['concurrency']:,}"
            + f" ({one['running']:,} run)" * (one["running"] < one["concurrency"]),
            *(figure(one[name] or None) for name in times),
            one["bound"],
        ]
        for one in plan["floors"]
    ]
    header = ["Concurrency", "Step ms", "Tok/s", "Tokens/expert"]
    header += ["Bytes ms", "Arithmetic ms", "Links ms", "Bound by"]
    note = ""
    if plan["accept_length"]:
        note = f"With every draft verified, and {plan['accept_length']:g} tokens accepted a step."
    elif plan["settings"]["speculative_algorithm"]["value"]:
        note = "Without drafts; give --accept-length to count them."
    title = f"Floor of a decoding step, at {plan['request_tokens']:,} tokens a request"
    return Section(title, [Table(header, rows, frozenset(range(7))), note])


def _layouts(plan: _Plan) -> Section:
    layouts = plan["layouts"] if plan["gpus"] > 1 else []
    rows = [
        [
            one["layout"]["name"],
            *_capacity_cells(one),
            figure(one["single_step_ms"]),
            figure(one["tokens_per_s"]),
            one["bound"] or "",
        ]
        for one in layouts[:_MOST_LAYOUTS]
    ]
    header = [
        "Layout",
        "Weights per GPU",
        "Tokens",
        "Running",
        "Step ms alone",
        "Tok/s",
        "Bound by",
    ]
    more = len(layouts) - len(rows)
    concurrency = layouts[0]["concurrency"] if layouts else 0
    return Section(
        f"Layouts that fit, by their floor at {counted(concurrency, 'request')}",
        [Table(header, rows, frozenset(range(1, 6))), f"--json lists {more} more." if more else ""],
    )


def _alternatives(plan: _Plan) -> Section:
    rows = [[one["change"], *_capacity_cells(one)] for one in plan["alternatives"]]
    header = ["With", "Weights per GPU", "Tokens", "Running"]
    return Section("Alternatives", [Table(header, rows, frozenset({1, 2, 3}))])


def _capacity_cells(summary: _Plan) -> list[str]:
    weights = size_text(summary["weight_bytes_per_gpu"])
    if not summary["fits"]:
        return [weights, "does not fit", ""]
    return [weights, f"{summary['max_total_tokens']:,}", f"{summary['max_running_requests']:,}"]
