"""Reads the `bootstrap_*` fields, with which a router pairs a request's prefill and decode."""

from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from redline.engine.allowed_hosts import FLAG, AllowedHosts
from redline.engine.frontend import fields
from redline.engine.frontend.fields import Fields
from redline.engine.frontend.native import NativeCall
from redline.engine.frontend.request_state import Call
from redline.spec.errors import RequestError
from redline.spec.messages import Bootstrap
from redline.spec.settings.kinds import Address
from redline.spec.settings.table import TABLE, Settings

_DEFAULT_PORT = TABLE["disaggregation_bootstrap_port"].default
_MAX_ROOM = 2**64 - 1
_MAX_HOST_CHARACTERS = 255


def pair_up(call: Call, body: Any, settings: Settings) -> None:
    """Turns a call into this server's half of it. A call without the fields stays whole."""
    given, sequences = Fields(body), call.sequences
    if settings.disaggregation_mode == "null" or given.get("bootstrap_room") is None:
        return

    def own(name: str, index: int) -> Any:
        """The field's value for one sequence. A list has an entry per prompt or sequence."""
        if not fields.is_list(value := given.get(name)):
            return value
        if not value or len(sequences) % len(value):
            raise RequestError(name, f"has {len(value)} entries for {len(sequences)} sequences")
        return value[index * len(value) // len(sequences)]

    allowed = AllowedHosts(settings.disaggregation_allowed_hosts)
    for index, sequence in enumerate(sequences):
        host, port = _host(own("bootstrap_host", index)), own("bootstrap_port", index)
        sequence.bootstrap = Bootstrap(
            host,
            fields.integer("bootstrap_port", _DEFAULT_PORT if port is None else port, 1, 65535),
            fields.integer("bootstrap_room", own("bootstrap_room", index), 0, _MAX_ROOM),
        )
        if settings.disaggregation_mode == "decode" and not allowed.may_allow(host):
            raise RequestError("bootstrap_host", f"{host} is not allowed; add it to {FLAG}")
        if settings.disaggregation_mode == "prefill":  # the router drops its tokens
            most = min(sequence.sampling.max_new_tokens, 1)
            changes = {"max_new_tokens": most, "min_new_tokens": 0, "grammar": ""}
            sequence.sampling = replace(sequence.sampling, **changes)
    if settings.disaggregation_mode == "decode" and isinstance(call, NativeCall):
        call.leave_out_prompt_logprobs()  # the router takes them from the prefill server


def _host(value: Any) -> str:
    if isinstance(value, str) and len(value) <= _MAX_HOST_CHARACTERS:
        bare = value.strip("[]")
        with suppress(ValueError):
            return Address.parts(f"[{bare}]:1" if ":" in bare else f"{bare}:1")[0]
    raise RequestError("bootstrap_host", "must be the prefill server's name or address")
