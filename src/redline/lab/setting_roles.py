"""The settings whose difference between two servers nobody chose."""

__all__ = ["INCIDENTAL", "setting_role"]

INCIDENTAL = "differs from one start to the next"
_DERIVED = "follows from other settings"

_PER_START = {
    "host",
    "port",
    "random_seed",
    "dist_init_addr",
    "status",
    "api_key",
    "admin_api_key",
    "instance_id",
    "startup_seconds",  # no setting, but a stored record may list it as one
}
# SGLang does not say where a value came from. It works these out from the free memory.
_FROM_MEMORY = {"max_total_num_tokens", "max_req_input_len"}


def setting_role(name: str) -> str | None:
    """Why a change in this setting is nobody's choice, or None if it may be."""
    if name in _PER_START or name.endswith(("_port", "_ports")):
        return INCIDENTAL
    return _DERIVED if name in _FROM_MEMORY else None
