"""Recognizes the lines of a server's log, and collects what they say about each start."""

import re
from collections import deque
from collections.abc import Callable
from typing import Any

from redline.lab.errors import FileError
from redline.lab.io.redaction import is_secret_name, redact, redact_line
from redline.lab.logs.arguments import parse_arguments
from redline.lab.logs.lines import Lines
from redline.lab.logs.prefixes import Clock, bare, ranks_of
from redline.lab.logs.start import Event, Start
from redline.lab.logs.traffic import TIER_CONTENTS, TIER_TOTALS, Status, Timeline, Traffic

_KEPT_STARTS = 50
_MAX_UNRECOGNIZED = 2**27  # give up after so many characters without a server's line
_MAX_NAMES = 1024  # the most ranks, changed settings or secrets that are kept
_MAX_QUOTE = 300
_TRACEBACK_LINES = 500
_NUMBER = r"(\d{1,12}(?:\.\d{1,6})?)"
_FIELD = re.compile(r"(?:, |\. )([#a-zA-Z][\w #()/-]{0,40}): (\d{1,12}(?:\.\d{1,6})?|True|False)")
_BATCH = re.compile(r"(Decode|Prefill) batch(?: \[\d+\])?(?=[.,] )")
_LIMIT = re.compile(r"(\w{1,40})=(-?\d{1,15})(?![\d.])")
_EXCEPTION = re.compile(
    r"(?<!\S)(?<!raise )(?<!except )((?:[a-z_][\w.]{0,80}\.)?"
    r"[A-Z]\w{0,60}(?:Error|Exception|Interrupt|Exit)(?::.*)?|Exception: .*)$"
)
# The stages of start-up, as SGLang and vLLM announce them, from the last to the first.
_STAGES = (
    ("warm-up", re.compile(r"Capture .{0,40}graph end|Graph capturing finished|Uvicorn running")),
    ("graph capture", re.compile(r"Capture .{0,40}graph begin|Capturing (?:CUDA|batch|num tok)")),
    ("the cache's set-up", re.compile(r"Load weight end|Model loading took")),
    ("the loading of weights", re.compile(r"Load weight begin|Starting to load model")),
)
_FREE_MEMORY = re.compile(rf"avail[ _]mem={_NUMBER} GB")
_FATAL = (
    "Scheduler hit an exception",
    "hit an exception: Traceback",
    "The core failed.",
    "EngineCore encountered a fatal error",
    "EngineCore failed to start",
    "Engine background task failed",
)
_REFUSAL = "redline serve: "
_DEATHS = (
    "Watchdog timeout",
    "watchdog timeout",
    "crashed with exit code",
    "Received sigquit from a child",
    "SIGQUIT received",
    "Segmentation fault",
    "Fatal Python error",
    "Main process exited, code=",
    "killed by the OOM killer",
    "died unexpectedly",
    _REFUSAL,
)
_STOPS = (
    "SIGTERM received",
    "The server has stopped.",
    "[shutdown]",
    "Shutting down",
    "systemd[1]: Stopping ",
)


class NotALogError(FileError):
    """The file holds no line that Redline, SGLang or vLLM would write."""


def read_log(path: str) -> "LogReader":
    reader = LogReader()
    reader.read(Lines(path))
    return reader


class LogReader:
    """Reads a log line by line, and sums it up as a `Start` for each time the server started.

    `logs`, `explain`, `report` and `verify` all use it. Its memory must not grow with the log, no
    line may make it raise, and all text that it keeps has its secrets hidden.
    """

    def __init__(self) -> None:
        self.name = ""
        self.damage: str | None = None
        self.lines = 0
        self.starts: deque[Start] = deque([Start(1, 1)])  # only the latest ones are kept
        self.crashes = 0
        self.holds_results = False  # whether the file also holds benchmark results
        self.clock, self.timeline = Clock(), Timeline()
        self.status: Status | None = None  # the totals at the latest decode line
        self.time: int | None = None
        self._dropped = Traffic()  # the totals of the starts that are no longer kept
        self._secrets: set[str] = set()
        self._recognized = False
        self._traceback = 0  # how many more lines to search for a traceback's exception
        self._fatal = False

    @property
    def start(self) -> Start:
        return self.starts[-1]

    @property
    def traffic(self) -> Traffic:
        total = Traffic()
        for part in self._dropped, *(start.traffic for start in self.starts):
            total.include(part)
        return total

    def read(self, lines: Lines, after_line: Callable[[], None] | None = None) -> None:
        self.name, characters, ended, has_line_feeds = lines.name, 0, True, False
        for line in lines:
            # A progress bar's updates end in a bare CR, and count as one line, as in an editor.
            self.lines += ended
            has_line_feeds = has_line_feeds or line[-1] == "\n"
            ended = line[-1] != "\r" or not has_line_feeds
            self.feed(line)
            if not self._recognized and (characters := characters + len(line)) > _MAX_UNRECOGNIZED:
                break
            if after_line:
                after_line()
        self.damage = lines.damage
        self.require_log()

    def require_log(self) -> None:
        if self._recognized:
            return
        why = "it has no line of settings, start-up or batches from Redline, SGLang or vLLM"
        if self.holds_results:
            why = "it holds a benchmark's results, which `redline report` reads"
        why = self.damage or (why if self.lines else "it is empty")
        raise NotALogError(f"{self.name} is not a server's log: {why}")

    def feed(self, line: str) -> None:
        text = bare(line).rstrip()
        if not text:
            self.holds_results |= '"completed"' in line
        elif "Receive: obj=" in text or "Finish: obj=" in text:
            pass  # --log-requests quotes prompts, which could imitate any other line
        elif "#running-req" in text and (batch := _BATCH.search(text)):
            self._batch(text, batch)
        elif ' HTTP/1.1" ' in text and "server_args" not in text[:_MAX_QUOTE]:
            pass  # an access log quotes the client's URL, which cannot be trusted either
        elif "Avg generation throughput" in text:
            self._vllm_status(text)
        else:
            self._other(text)

    def _batch(self, text: str, batch: re.Match[str]) -> None:
        values = dict(_FIELD.findall(text, batch.end()))
        if (running := _number(values, "#running-req")) is None:
            return
        dp_rank, ranks = ranks_of(text)
        if not self._is_reporting_rank(batch[1], dp_rank, ranks):
            return
        time, traffic = self._seen(text, "sglang"), self.start.traffic
        pools = "token usage", "full token usage", "swa token usage"
        usages = [usage for name in pools if (usage := _number(values, name)) is not None]
        status = Status(
            int(running),
            int(_number(values, "#queue-req") or 0),
            max(usages, default=None),
            _number(values, "mamba usage"),
            _number(values, f"{'gen' if batch[1] == 'Decode' else 'input'} throughput (token/s)"),
            {"True": True, "False": False}.get(values.get("cuda graph", "")),
        )
        if batch[1] == "Prefill":
            traffic.add_prefill(status, self.start.sums["Prefill"].add(time, dp_rank, status))
            traffic.prompt_tokens += int(_number(values, "#new-token") or 0)
            traffic.cached_tokens += int(_number(values, "#cached-token") or 0)
            return
        if length := _number(values, "accept len"):
            traffic.add_acceptance(length, _number(values, "accept rate"))
        self._decode(time, dp_rank, status)

    def _vllm_status(self, text: str) -> None:
        values = dict(_FIELD.findall(text))
        if (running := _number(values, "Running")) is None:
            return
        usage = _number(values, "GPU KV cache usage")
        status = Status(
            int(running),
            int(_number(values, "Waiting") or _number(values, "Pending") or 0),
            usage and round(usage / 100, 4),
            None,
            _number(values, "Avg generation throughput"),
            None,
        )
        engine = re.search(r"Engine (\d{1,3}):", text)
        self._decode(self._seen(text, "vllm"), int(engine[1]) if engine else 0, status)
        if preempted := int(_number(values, "Preemptions") or 0):
            self.start.traffic.retractions += 1
            self.start.traffic.retracted_requests += preempted
        if (hits := _number(values, "Prefix cache hit rate")) is not None:
            self.start.facts["cache_hit_rate"] = hits / 100

    def _decode(self, time: int | None, dp_rank: int, status: Status) -> None:
        sums = self.start.sums["Decode"]
        joins = bool(sums.ranks) and dp_rank not in sums.ranks
        self.status = sums.add(time, dp_rank, status)
        self.start.traffic.add_decode(status, self.status)
        if time is not None:
            self.timeline.add(time, self.status, joins)

    def _is_reporting_rank(self, kind: str, dp_rank: int, ranks: str) -> bool:
        """Several ranks of a scheduler may print the same line. Only the first rank seen counts."""
        reporting_ranks = self.start.reporting_ranks
        if len(reporting_ranks) < _MAX_NAMES:
            reporting_ranks.setdefault((kind, dp_rank), ranks)
        return reporting_ranks.get((kind, dp_rank)) == ranks

    def _seen(self, text: str, engine: str | None = None) -> int | None:
        """Records that this line is certainly a server's, and returns its time."""
        start, time = self.start, self.clock.read(text)
        self._recognized = self._recognized or engine is not None
        start.engine = start.engine or engine
        if time is not None:
            self.time = time
            start.began = time if start.began is None else start.began
        return time

    def _event(self, text: str, quoted: str) -> Event:
        quote = redact_line(quoted[: 4 * _MAX_QUOTE], self._secrets)[:_MAX_QUOTE]
        return Event(self.lines, self._seen(text), quote)

    def _begin(self, again: bool = False) -> None:
        """Handles a start-up line: opens a new `Start` if the current one is past start-up.

        `again` says that the current start already had such a line, which also means a restart.
        """
        if not (again or self.start.has_served or self.start.has_ended):
            return
        if self.start.engine is None:  # the errors so far were another program's, so discard them
            self.starts[-1], self.crashes = Start(self.start.number, self.lines), 0
        else:
            self.starts.append(Start(self.start.number + 1, self.lines))
        self._traceback, self._fatal = 0, False
        if len(self.starts) > _KEPT_STARTS:
            self._dropped.include(self.starts.popleft().traffic)

    def _other(self, text: str) -> None:
        for needle, pattern, handle in _RULES:
            if needle in text and (match := pattern.search(text)):
                handle(self, text, match)
                break
        else:
            self._check_for_errors(text)
        if (start := self.start).engine and not (start.has_served or start.has_ended):
            if stage := next((name for name, mark in _STAGES if mark.search(text)), None):
                start.facts["stage"] = stage
            if free := _FREE_MEMORY.search(text):
                start.facts["free_gb"] = float(free[1])

    def _check_for_errors(self, text: str) -> None:
        start = self.start
        if any(mark in text for mark in _FATAL):
            self._fatal, self._traceback = True, _TRACEBACK_LINES
            self._crashed(text, text)
        elif "Traceback (most recent call last)" in text:
            self._traceback = _TRACEBACK_LINES
        elif any(mark in text for mark in _STOPS):
            start.stopped = start.stopped or self._event(text, "")
        elif mark := next((mark for mark in _DEATHS if mark in text), None):
            if mark == _REFUSAL and not start.crash:
                if start.stopped:  # this is a new start that was refused at once
                    self._begin()
                self._seen(text, "redline")
            if "status=0/" not in text:
                cause = start.error if start.error and self.lines - start.error.line < 10 else None
                self._crashed(text, cause.text if cause else text[text.index(mark) :])
        elif text.endswith("Killed") and start.engine:
            self._crashed(text, "Killed, as the kernel does when the host runs out of memory")
        elif self._traceback:
            self._traceback -= 1
            if match := _EXCEPTION.search(text[: 8 * _MAX_QUOTE]):
                self._exception(self._event(text, match[1]))

    def _exception(self, event: Event) -> None:
        start, self._traceback = self.start, 0
        if event.text.startswith("KeyboardInterrupt"):
            start.stopped = start.stopped or event
        elif self._fatal and start.crash:
            start.crash, self._fatal = start.crash._replace(text=event.text), False
        elif not start.has_ended:
            start.error, start.errors = event, start.errors + 1

    def _crashed(self, text: str, quoted: str) -> None:
        """Records a crash. After a stop or a crash, more errors are only other processes ending."""
        if self.start.has_ended:
            self._fatal = False
        else:
            self.start.crash = self._event(text, quoted)
            self.crashes += 1

    def _server_args(self, text: str, match: re.Match[str]) -> None:
        arguments = parse_arguments(text[match.end() :])
        if not arguments or (arguments.get("node_rank") and self.start.arguments):
            return
        self._begin(bool(self.start.arguments))
        self._keep(arguments, text, match)
        # Redline prints this line in SGLang's format, and only Redline has this setting.
        self.start.engine = "redline" if "oea_baseline" in arguments else "sglang"
        self._seen(text, self.start.engine)

    def _keep(self, arguments: dict[str, Any], text: str, match: re.Match[str]) -> None:
        """Stores the arguments with their secrets hidden, and remembers those for later lines."""
        self.start.arguments_as_dict = match[0].endswith("{")
        self.start.facts["only_model"] = "LLM engine" in match[0]
        self.start.facts["cut_arguments"] = "args" in match[0] and text[-1] not in ")}"
        for name, value in arguments.items():
            if is_secret_name(name) and len(self._secrets) < _MAX_NAMES:
                values = value if isinstance(value, list) else [value]
                self._secrets.update(each for each in values if isinstance(each, str))
        self.start.arguments = {
            name: redact_line(value) if isinstance(value, str) and value[:1] != "{" else value
            for name, value in redact(arguments, self._secrets).items()
        }

    def _vllm_banner(self, text: str, match: re.Match[str]) -> None:
        self._begin(self.start.version is not None)
        self.start.version = match[1]
        self._seen(text, "vllm")

    def _vllm_arguments(self, text: str, match: re.Match[str]) -> None:
        self._begin(bool(self.start.arguments))
        self._keep(parse_arguments(text[match.end() :]), text, match)
        self._seen(text, "vllm")

    def _vllm_engine(self, text: str, match: re.Match[str]) -> None:
        self._begin()
        start = self.start
        start.version = start.version or match[1]
        if not start.arguments:
            self._keep(
                {"model": parse_arguments(text[match.end() :] + ")").get("model")}, text, match
            )
        if sizes := re.search(r"capture_sizes['\"]: ?\[([\d, ]{1,4000})\]", text):
            start.graph_buckets = _sizes(sizes[1])
        if drafts := re.search(r"num_spec_tokens=(\d{1,3})", text):
            start.facts["drafts"] = int(drafts[1])
        start.facts["eager"] = "enforce_eager=True" in text
        self._seen(text, "vllm")

    def _vllm_capacity(self, text: str, match: re.Match[str]) -> None:
        self.start.limits["max_total_num_tokens"] = int(match[1].replace(",", ""))
        self._seen(text, "vllm")

    def _vllm_acceptance(self, text: str, match: re.Match[str]) -> None:
        rate = re.search(rf"Draft acceptance rate: {_NUMBER}%", text)
        self.start.traffic.add_acceptance(float(match[1]), float(rate[1]) / 100 if rate else None)
        self._seen(text, "vllm")

    def _vllm_preemption(self, text: str, match: re.Match[str]) -> None:
        """vLLM logs only one preemption in fifty, but includes the running total."""
        traffic, total = self.start.traffic, re.search(r"cumulative_preemption=(\d{1,12})", text)
        traffic.retractions += 1
        traffic.retracted_requests = max(
            traffic.retracted_requests + 1, int(total[1]) if total else 0
        )
        self._seen(text, "vllm")

    def _limits(self, text: str, match: re.Match[str]) -> None:
        self._begin()
        found = _LIMIT.findall(text, match.start())[:20]
        self.start.limits = {name: int(value) for name, value in found}
        self.start.facts["on_cpu"] = "available_cpu_mem" in text
        self._seen(text, "sglang")

    def _retraction(self, text: str, match: re.Match[str]) -> None:
        self._seen(text, "sglang")
        if self._is_reporting_rank("Retract", *ranks_of(text)):
            self.start.traffic.retractions += 1
            self.start.traffic.retracted_requests += int(match[1])

    def _tiers(self, text: str, match: re.Match[str]) -> None:
        values, (dp_rank, _) = dict(_FIELD.findall(text, match.end())), ranks_of(text)
        names = *TIER_TOTALS, *TIER_CONTENTS
        figures = {name: int(n) for name in names if (n := _number(values, f"#{name}")) is not None}
        if len(figures) == len(names) and dp_rank < _MAX_NAMES:  # a line may have been cut short
            self._seen(text, "redline")
            self.start.add_tiers(dp_rank, figures)

    def _default_of_speculation(self, text: str, match: re.Match[str]) -> None:
        self._begin(bool(self.start.arguments))  # SGLang prints this before its arguments
        self.start.facts["speculation_set_running"] = int(match[1])
        self._seen(text, "sglang")

    def _fact(self, text: str, match: re.Match[str]) -> None:
        self._begin()
        for name, value in match.groupdict().items():
            if value is not None:  # keep the first value, since a draft model's comes second
                self.start.facts.setdefault(name, int(value) if value.isdecimal() else value)
        self._seen(text, "sglang")

    def _graphs(self, text: str, match: re.Match[str]) -> None:
        self.start.graph_buckets = self.start.graph_buckets or _sizes(match[1])
        self._seen(text, "sglang")

    def _change(self, text: str, match: re.Match[str]) -> None:
        """Records Redline's line about a setting that it ignored or limited."""
        start, name = self.start, match["flag"].replace("-", "_")
        if start.engine == "redline" and not start.has_served and len(start.changes) < _MAX_NAMES:
            source = "limited" if "limited" in match.groupdict() else "ignored"
            reason = redact_line(match["reason"][: 4 * _MAX_QUOTE], self._secrets)
            asked = match["asked"] and redact({name: match["asked"]}, self._secrets)[name]
            start.changes[name] = source, asked, reason

    def _ready(self, text: str, match: re.Match[str]) -> None:
        self._seen(text, "vllm" if "vLLM" in match[0] else "sglang")
        self.start.ready = self.start.ready or self._event(text, "")

    def _results(self, text: str, match: re.Match[str]) -> None:
        self.holds_results = True


def _number(values: dict[str, str], name: str) -> float | None:
    text = values.get(name)
    return float(text) if text and text[0].isdigit() else None


def _sizes(text: str) -> list[int]:
    return sorted({int(size) for size in re.findall(r"\d{1,9}", text)})


_VERSION = r"v?(\d[\w.+-]{0,40})"
_FLAG = r"\] --(?P<flag>[a-z0-9-]{1,80}(?:\.\w{1,80})?)"
# Each rule has a substring that is quick to test, a pattern, and a handler. The first match wins.
_RULES = [
    (needle, re.compile(pattern), handle)
    for needle, pattern, handle in (
        ("server_args=", r"server_args=(?:ServerArgs\(|\{)", LogReader._server_args),
        ("max_total_num_tokens=", r"max_total_num_tokens=\d", LogReader._limits),
        ("#retracted_reqs", r"#retracted_reqs: (\d{1,9})", LogReader._retraction),
        ("Cache tiers", r"Cache tiers(?=, #)", LogReader._tiers),
        ("Mean acceptance", rf"Mean acceptance length: {_NUMBER}", LogReader._vllm_acceptance),
        ("is preempted by", r"is preempted by PreemptionMode", LogReader._vllm_preemption),
        ("version ", rf"(?:vLLM API server|█ ) version {_VERSION}", LogReader._vllm_banner),
        (" args: ", r"non-default args: \{|\] args: Namespace\(", LogReader._vllm_arguments),
        ("LLM engine", rf"LLM engine \({_VERSION}\) with config: ", LogReader._vllm_engine),
        ("GPU KV cache size", r"KV cache size: (\d[\d,]{0,18}) tokens", LogReader._vllm_capacity),
        (
            "is reset to",
            r"requests is reset to (\d{1,9}) for spec",
            LogReader._default_of_speculation,
        ),
        (
            "Load weight",
            r"Load weight (?:begin\.|end\..{0,200}?type=(?P<architecture>\w{1,80}))",
            LogReader._fact,
        ),
        (
            "KV Cache is",
            r"Cache is allocated\. (?:dtype: torch\.(?P<cache_dtype>\w{1,40}))?",
            LogReader._fact,
        ),
        ("Mamba Cache is", r"max_mamba_cache_size: (?P<state_slots>\d{1,9})", LogReader._fact),
        ("by default", r"Use (?P<attention_backend>\w{1,40}) backend by default", LogReader._fact),
        (
            "Capture ",
            r"(?i)cuda graph (?:bs |begin\.[^[]{0,200} bs=)\[([\d, ]{1,4000})\]",
            LogReader._graphs,
        ),
        (
            "] --",
            rf"{_FLAG}(?: (?P<asked>.{{1,300}}?))? has no effect: (?P<reason>.*)",
            LogReader._change,
        ),
        (
            "] --",
            rf"{_FLAG} is (?P<limited>\S+?)(?:, not (?P<asked>\S+))?: (?P<reason>.*)",
            LogReader._change,
        ),
        ("fired up", r"The server is fired up and ready to roll", LogReader._ready),
        ("Starting vLLM", r"Starting vLLM (?:API )?server", LogReader._ready),
        ("Serving Benchmark Result", r"Serving Benchmark Result", LogReader._results),
    )
]
