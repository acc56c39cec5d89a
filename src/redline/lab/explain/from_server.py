"""The settings of a running server."""

from redline.lab.client.control import Control
from redline.lab.client.server_facts import ask_server, read_architecture
from redline.lab.client.target import Target
from redline.lab.explain.explanation import Account
from redline.lab.explain.from_launch import Assumptions
from redline.lab.explain.from_log import take_limits
from redline.lab.explain.sglang_rules import Context, apply_rules, take_printed
from redline.spec.errors import SettingError

__all__ = ["account_of_server"]

_LIMITS = "max_total_num_tokens", "max_req_input_len"


def account_of_server(url: str, assumed: Assumptions) -> Account:
    target = Target(url)
    with Control(target) as control:
        facts = ask_server(control, target)
        architecture = read_architecture(control, target)
    if facts.info is None or "model_path" not in facts.settings:
        raise SettingError(f"{target.base_url} has no /server_info with settings; give its log")
    if isinstance(explained := facts.info.get("settings"), dict):
        account = Account(target.base_url, "server", "redline", facts.version)
        account.take_explained(explained, inferred=False)
        return account
    account = Account(target.base_url, "server", "sglang", assumed.sglang_version or facts.version)
    take_printed(account, {n: v for n, v in facts.printed.items() if n not in _LIMITS})
    limits = {"max_total_num_tokens": facts.number(_LIMITS[0]), "context_len": facts.context}
    take_limits(account, {key: n for key, n in limits.items() if n}, "the server")
    if "decode" in facts.info:
        account.notes.append("This is a router; the settings are its first decode server's.")
    known = {"architecture": architecture} if architecture else {}
    context = Context(assumed.gpu, False, facts.capacity_per_rank, "internal_states", known)
    apply_rules(account, context)
    return account
