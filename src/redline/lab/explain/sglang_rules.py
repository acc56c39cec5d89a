"""SGLang's rules for its settings: which flags it ignores, and which values it overrides.

For a launch command, the rules forecast each value. For a log or a running server they only give
the reason for an observed value. They never replace it, except for a flag that SGLang ignores.
"""

import re
from dataclasses import dataclass, field
from typing import Any

from redline.lab.explain.explanation import Explanation, Finding, Setting
from redline.lab.explain.sglang_flags import (
    CHECKED,
    DEFAULTS,
    GONE_IN_1,
    NEW_IN_1,
    UNREAD,
    WORKED_OUT,
    Version,
    parse_version,
)
from redline.spec.cost.memory import GIB
from redline.spec.hardware import Gpu
from redline.spec.settings.declaration import flag

_USUAL_VERSION = 0, 5, 12
_SPECULATION_REQUESTS = 48
_STRATEGIES = "mamba_scheduler_strategy", "mamba_radix_cache_strategy"
_FAMILIES = {
    "Qwen3.5": r"qwen3[._]?[56](?!\d*b)",
    "Qwen3-Next": r"qwen3[_-]?next",
    "GLM-5": r"glm-?5(?!_?next|\.3-flash)|glm_?moe_?dsa",
    "DeepSeek-V4": r"deepseek[_-]?v4(?![._]?1)",
    "DeepSeek-V3.2": r"deepseek[_-]?v3\.?2",
}
_HYBRIDS = "Qwen3.5", "Qwen3-Next"
_NO_PIECEWISE = (
    "enable_dp_attention",
    "pp_size",
    "attn_cp_size",
    "disaggregation_mode",
    "enable_lora",
    "lora_paths",
    "enable_torch_compile",
    "moe_a2a_backend",
    "cpu_offload_gb",
    "enable_hierarchical_cache",
    "enable_deterministic_inference",
)


@dataclass
class Context:
    """What the rules know besides the settings."""

    gpu: Gpu | None = None
    at_least_1: bool = False  # the source looks like SGLang 1.0 or later, but names no version
    running: int | None = None  # max_running_requests, as one scheduler reported it
    running_seen_in: str = "the scheduler's line"
    facts: dict[str, Any] = field(default_factory=dict)  # the same keys as `Start.facts`


def take_printed(explanation: Explanation, printed: dict[str, Any]) -> None:
    """Stores the arguments that a server printed, some of which it had already changed."""
    for name, value in printed.items():
        if value is None or (name in DEFAULTS and value == DEFAULTS[name]):
            explanation.settings[name] = Setting(value, None, "default")
        elif name in DEFAULTS and name not in WORKED_OUT:
            explanation.settings[name] = Setting(value, value, "user")
        else:
            explanation.settings[name] = Setting(value, None, "unknown")


def apply_rules(explanation: Explanation, context: Context) -> None:
    rules = _Rules(explanation, context)
    rules.renamed_flags()
    rules.ignored_flags()
    rules.by_memory()
    rules.dp_attention()
    rules.families()
    rules.hybrid_cache()
    rules.piecewise_graphs()
    rules.running_requests()
    rules.environment()


class _Rules:
    """Each public method applies one group of rules to the explanation, in place."""

    def __init__(self, explanation: Explanation, context: Context) -> None:
        self.explanation, self.context = explanation, context
        self.value, self.note = explanation.value, explanation.notes.append
        self.version = self._version()
        named = str(context.facts.get("architecture") or self.value("model_path", "")).lower()
        self.family = next((f for f, pattern in _FAMILIES.items() if re.search(pattern, named)), "")
        if self.family and "architecture" not in context.facts:
            self.note(f"The model is taken to be {self.family}, from its name.")
        self.hybrid = self.family in _HYBRIDS or any(
            map(context.facts.get, ("state_slots", "hybrid"))
        )
        self.speculating = bool(self.value("speculative_algorithm"))
        self.groups = explanation.attention_groups

    def _version(self) -> Version:
        if version := parse_version(self.explanation.version):
            if not CHECKED[0] <= version <= CHECKED[1]:
                self.note("The rules are those of SGLang 0.5.9 to 1.0.1, and may differ.")
            return version
        if self.context.at_least_1:
            self.note("The source has the form of SGLang 1.0, so 1.0.1's rules apply.")
            return CHECKED[1]
        self.note("SGLang 0.5.12 is assumed; --sglang-version names another.")
        return _USUAL_VERSION

    def _asked(self, name: str) -> bool:
        setting = self.explanation.settings.get(name)
        return setting is not None and setting.source == "user"

    def _ignore(self, name: str, reason: str) -> None:
        if self._asked(name):
            value = DEFAULTS.get(name)
            self.explanation.infer(name, reason, value=value, source="ignored")

    def _derive(self, name: str, value: Any, reason: str) -> None:
        """Records SGLang's choice for a setting that the user left open."""
        explanation = self.explanation
        if not explanation.observed:
            if self.value(name, "auto") == "auto":
                explanation.infer(name, reason, value=value, source="derived")
        elif name in explanation.settings and self.value(name) == value:
            explanation.infer(name, reason, requested=None, source="derived")

    def _force(self, name: str, value: Any, reason: str, *remedies: str) -> None:
        """Records a value that SGLang imposes, whatever the user asked for."""
        explanation = self.explanation
        if explanation.observed:
            self._derive(name, value, reason)
        elif not self._asked(name) or self.value(name) != value:
            source = "limited" if self._asked(name) else "derived"
            explanation.infer(name, reason, value=value, source=source, remedies=remedies)

    def _refuse(self, name: str, message: str, remedy: str) -> None:
        if not self.explanation.observed:
            self.explanation.findings.append(Finding("refused", message, remedy, name))

    def renamed_flags(self) -> None:
        dotted = ".".join(map(str, self.version))
        for name in filter(self._asked, list(self.explanation.settings)):
            message = f"SGLang {dotted} does not take {flag(name)}."
            if self.version >= CHECKED[1] and name in GONE_IN_1:
                self._refuse(name, message, f"Use {GONE_IN_1[name]}.")
            elif self.explanation.version and self.version <= _USUAL_VERSION and name in NEW_IN_1:
                self._refuse(name, message, "Use the older flag, or a later release.")

    def ignored_flags(self) -> None:
        explanation, gpu = self.explanation, self.context.gpu
        for name in UNREAD:
            warns = ", and warns of it" * (self.version >= CHECKED[1])
            self._ignore(name, f"SGLang parses it but never reads it{warns}")
        for name in "enable_flashinfer_allreduce_fusion", "flashinfer_allreduce_fusion_backend":
            if gpu and gpu.capability != (9, 0) and gpu.capability[0] != 10:
                architecture = "SM{}{}".format(*gpu.capability)
                reason = f"the fusion runs only on SM90 and SM10x, and {gpu.name} is {architecture}"
                self._ignore(name, reason)
            elif self.value("tp_size", 1) == 1:
                self._ignore(name, "with one tensor rank there is no all-reduce to fuse")
            elif not gpu and self._asked(name):
                reason = "it does nothing outside SM90 and SM10x, so not on SM120; give --gpu"
                explanation.infer(name, reason)
        name, runner = "enable_fused_moe_sum_all_reduce", self.value("moe_runner_backend", "auto")
        if runner not in ("auto", "triton"):
            self._ignore(name, f"only the Triton runner reads it, and the runner is {runner}")
        elif runner == "auto" and self._asked(name):
            reason = "it does nothing unless SGLang picks the Triton runner"
            explanation.infer(name, reason)
        name = "enable_deterministic_inference"
        if not self.value(name) and name in explanation.settings:
            explanation.infer(name, "so a request's seed is ignored")

    def by_memory(self) -> None:
        explanation, gpu = self.explanation, self.context.gpu
        if gpu and 60 * GIB <= gpu.free_memory < 160 * GIB:
            reason = "the default for a GPU of 60 to 160 GiB"
            self._derive("chunked_prefill_size", 8192, reason)
            name = "cuda_graph_max_bs" + "_decode" * (self.version >= CHECKED[1])
            self._derive(name, 512 if explanation.count("tp_size", 1) >= 4 else 256, reason)
        if backend := self.context.facts.get("attention_backend"):
            reason = "the log says that it is SGLang's default"
            explanation.change("attention_backend", value=backend, source="derived", reason=reason)
        dtype = self.context.facts.get("cache_dtype")
        if dtype and self.value("kv_cache_dtype", "auto") == "auto":
            reason = "the log says that the cache has this type"
            explanation.change("kv_cache_dtype", value=dtype, source="derived", reason=reason)

    def dp_attention(self) -> None:
        explanation, groups = self.explanation, self.groups
        if groups == 1:
            self._ignore("enable_dp_attention", "--dp-size is 1")
            return
        reason = f"data-parallel attention divides it among {groups} groups"
        if total := explanation.count("max_running_requests"):
            explanation.infer("max_running_requests", f"{groups} ranks of {total // groups}")
        name, slower = "schedule_conservativeness", "data-parallel attention multiplies it by 0.3"
        if explanation.observed:
            if "chunked_prefill_size" in explanation.settings:
                explanation.infer("chunked_prefill_size", reason)
            self._derive(name, 0.3, slower)
            return
        if chunk := explanation.count("chunked_prefill_size"):
            remedy = f"ask for {chunk * groups} to give each group {chunk}"
            self._force("chunked_prefill_size", chunk // groups, reason, remedy)
        if isinstance(value := self.value(name, 1.0), int | float):
            self._force(name, round(0.3 * value, 6), slower)

    def families(self) -> None:
        explanation, gpu = self.explanation, self.context.gpu
        if self.family == "GLM-5":
            self._force("page_size", 64, "GLM-5's sparse attention needs pages of 64")
            if gpu:
                blackwell = gpu.capability >= (10, 0)
                reason = f"GLM-5's default {'on' if blackwell else 'before'} Blackwell"
                self._derive("kv_cache_dtype", "fp8_e4m3" if blackwell else "bfloat16", reason)
        if self.family == "DeepSeek-V4":
            self._force("attention_backend", "dsv4", "DeepSeek-V4 has its own attention")
            self._force("page_size", 256, "DeepSeek-V4's cache needs pages of 256")
            self._derive("kv_cache_dtype", "fp8_e4m3", "the default for DeepSeek-V4")
            self._derive("max_running_requests", 256, "the default for DeepSeek-V4")
        if self.value("disaggregation_mode") == "decode" and not self.value(
            "disaggregation_decode_enable_radix_cache"
        ):
            self._force("disable_radix_cache", True, "a decode server keeps no prefixes by default")
        if str(self.value("speculative_algorithm")).upper() == "NEXTN" and not explanation.observed:
            reason = "NEXTN is another name for EAGLE"
            explanation.infer("speculative_algorithm", reason, value="EAGLE")

    @property
    def _extra_buffer(self) -> bool:
        return any(self.value(name) == "extra_buffer" for name in _STRATEGIES)

    def hybrid_cache(self) -> None:
        if not self.hybrid or self._extra_buffer or self.value("disable_radix_cache"):
            return
        if self.version > _USUAL_VERSION and "no_buffer" not in map(self.value, _STRATEGIES):
            return  # later releases choose the strategy themselves
        strategy = flag(_STRATEGIES[self.version >= CHECKED[1]])
        reason = "a hybrid model's no_buffer strategy needs it while prefixes are cached"
        self._force("page_size", 1, reason, f"give {strategy} extra_buffer")
        self._force("disable_overlap_schedule", True, reason)
        if self.speculating:
            self._refuse(
                "speculative_algorithm",
                "SGLang refuses speculation on a hybrid model with no_buffer and the radix cache.",
                f"Give {strategy} extra_buffer, or --disable-radix-cache.",
            )

    def piecewise_graphs(self) -> None:
        explanation = self.explanation
        causes = [f"with {flag(name)}" for name in _NO_PIECEWISE if self._is_on(name)]
        if self.family:
            causes.insert(
                0, f"for {self.family}" + ", a multimodal model" * (self.family == "Qwen3.5")
            )
        if not causes or self.version >= CHECKED[1]:
            return
        reason = f"SGLang silently turns piecewise graphs off {causes[0]}"
        if self.version > CHECKED[0]:
            self._ignore("enable_piecewise_cuda_graph", reason)
            if explanation.observed or not self._asked("disable_piecewise_cuda_graph"):
                self._force("disable_piecewise_cuda_graph", True, reason)

    def _is_on(self, name: str) -> bool:
        return self.value(name, DEFAULTS[name]) not in (DEFAULTS[name], False, [])

    def running_requests(self) -> None:
        explanation, context, name = self.explanation, self.context, "max_running_requests"
        by_speculation = f"speculation sets it to {_SPECULATION_REQUESTS} when it is not given"
        if said := context.facts.get("speculation_set_running"):
            reason = f"the log says that speculation set it to {said}"
            explanation.change(name, value=said, requested=None, source="derived", reason=reason)
        elif self.speculating:
            self._derive(name, _SPECULATION_REQUESTS, by_speculation)
        asked, each = explanation.count(name), context.running
        if each is None:
            self._forecast_slots(asked)
        elif not asked:
            reason = "it follows from the size of the cache" + " and the state slots" * self.hybrid
            seen = (f"{context.running_seen_in} says {each}",)
            explanation.infer(name, reason, value=each * self.groups, source="derived", seen=seen)
        elif each < asked // self.groups:
            self._explain_limit(asked, each)

    def _slots_per_request(self) -> tuple[int, str]:
        """Returns how many recurrent-state slots a hybrid model's request takes, and why."""
        if self.value("disable_radix_cache"):
            return 1, "without the radix cache"
        if not self._extra_buffer:
            return 3, "with the radix cache"
        if self.value("disable_overlap_schedule"):
            return 4, "with extra_buffer"
        return 5, "with extra_buffer and overlap scheduling"

    def _slot_remedies(self, slots: int) -> tuple[str, ...]:
        remedies = [
            f"give --max-mamba-cache-size {slots}",
            "or raise --mamba-full-memory-ratio or --mem-fraction-static",
        ]
        if self.value("mamba_ssm_dtype") != "bfloat16":
            remedies.append("or halve each slot with --mamba-ssm-dtype bfloat16")
        if not self.value("disable_radix_cache"):
            remedies.append("or give --disable-radix-cache, for one slot a request")
        return tuple(remedies)

    def _forecast_slots(self, asked: int) -> None:
        explanation, name = self.explanation, "max_running_requests"
        if not self.hybrid or not asked:
            return
        (each, why), slots = self._slots_per_request(), explanation.count("max_mamba_cache_size")
        slots = self.context.facts.get("state_slots") or slots
        if not slots:
            before = explanation.settings[name].reason
            reason = f"it holds only if memory allows {asked * each} state slots, {each} a request"
            explanation.infer(name, "; ".join(filter(None, (before, reason))))
        elif slots // each < asked:
            explanation.infer(
                name,
                f"there are {slots} state slots, and a request takes {each} {why}",
                value=slots // each,
                requested=asked,
                source="limited",
                remedies=self._slot_remedies(asked * each),
            )

    def _explain_limit(self, asked: int, running: int) -> None:
        """Explains why the scheduler runs fewer requests than the user asked for."""
        explanation, context, name = self.explanation, self.context, "max_running_requests"
        seen = [f"the arguments say {asked}", f"{context.running_seen_in} says {running}"]
        (each, why), slots = self._slots_per_request(), context.facts.get("state_slots")
        if slots:
            seen.append(f"the Mamba Cache line says {slots} slots")
        slots = slots or explanation.count("max_mamba_cache_size") // self.groups
        fitting = [k for k in (each, 5, 4, 3, 1) if slots // k == running]
        if fitting and fitting[0] != each:
            each, why = fitting[0], "by these figures"
        if self.hybrid and (fitting or not slots):
            count = slots or f"{running * each} to {running * each + each - 1}"
            reason = (
                f"the state slots limit it: there are {count}, and a request takes {each} {why}"
            )
            remedies = self._slot_remedies(asked * each)
            if self.speculating:
                reason += f"; memory to verify {asked} requests' drafts was set aside first"
                remedies += ("or set less aside, with fewer draft tokens or a lower limit",)
        else:
            reason = "the scheduler lowered it, probably to what the cache can hold"
            remedies = ("raise --mem-fraction-static", "or lower --context-length")
        if explanation.settings[name].source == "derived":
            reason += f" ({explanation.settings[name].reason})"
        explanation.settings[name] = Setting(
            running * self.groups, asked, "limited", reason, tuple(seen), True, remedies
        )

    def environment(self) -> None:
        variables, findings = self.explanation.environment, self.explanation.findings
        if "SGLANG_ENABLE_SPEC_V2" in variables and self.version >= CHECKED[1]:
            message = "SGLANG_ENABLE_SPEC_V2 has no effect: SGLang 1.0.1 does not declare it."
            findings.append(Finding("no-effect", message, "Leave the variable out."))
        if variables.get("SGLANG_SIMULATE_ACC_LEN", "-1") != "-1":
            message = "SGLANG_SIMULATE_ACC_LEN forces drafts to be accepted, so answers are wrong."
            findings.append(Finding("simulated-acceptance", message, "Set it only to benchmark."))
