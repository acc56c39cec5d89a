"""Explains the settings of a running server, from its /server_info."""

from redline.lab.client.control import Control
from redline.lab.client.server_facts import ask_server, read_architecture
from redline.lab.client.target import Target
from redline.lab.explain.explanation import Explanation
from redline.lab.explain.from_launch import Assumptions
from redline.lab.explain.from_log import take_limits
from redline.lab.explain.sglang_rules import Context, apply_rules, take_printed
from redline.spec.errors import SettingError

_LIMITS = "max_total_num_tokens", "max_req_input_len"


def explain_server(url: str, assumed: Assumptions) -> Explanation:
    target = Target(url)
    with Control(target) as control:
        facts = ask_server(control)
        architecture = read_architecture(control)
    if facts.info is None or "model_path" not in facts.settings:
        raise SettingError(f"{target.base_url} has no /server_info with settings; give its log")
    if isinstance(explained := facts.info.get("settings"), dict):
        explanation = Explanation(target.base_url, "server", "redline", facts.version)
        explanation.take_explained(explained, inferred=False)
        return explanation
    explanation = Explanation(
        target.base_url, "server", "sglang", assumed.sglang_version or facts.version
    )
    take_printed(explanation, {n: v for n, v in facts.printed.items() if n not in _LIMITS})
    limits = {"max_total_num_tokens": facts.number(_LIMITS[0]), "context_len": facts.context}
    take_limits(explanation, {key: n for key, n in limits.items() if n}, "the server")
    if "decode" in facts.info:
        explanation.notes.append("This is a router; the settings are its first decode server's.")
    known = {"architecture": architecture} if architecture else {}
    context = Context(assumed.gpu, False, facts.capacity_per_rank, "internal_states", known)
    apply_rules(explanation, context)
    return explanation
