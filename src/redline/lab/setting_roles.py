"""Recognizes the settings that can differ between two servers although no user chose so.

`compare` and `diff` use this to avoid blaming a port or a random seed for a change.
"""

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
    "startup_seconds",  # this is not a setting, but a stored record may list it as one
}
# SGLang derives these from the free memory, but does not mark them as derived.
_FROM_MEMORY = {"max_total_num_tokens", "max_req_input_len"}


def setting_role(name: str) -> str | None:
    """Returns why this setting changes without being chosen, or None if a user may choose it."""
    if name in _PER_START or name.endswith(("_port", "_ports")):
        return INCIDENTAL
    return _DERIVED if name in _FROM_MEMORY else None
