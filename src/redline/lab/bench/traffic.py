"""Generates the conversations of a run, at random or from a dataset file.

The workload's seed decides the lengths, order and arrival times. The salt decides the words. So
runs with different salts do the same work, but share no prefix in a server's cache.
"""

import itertools
import math
import random
from collections.abc import Iterator
from typing import Any, NamedTuple

from msgspec.structs import replace

from redline.lab.bench.agents.scripts import open_traces, write_scripts
from redline.lab.bench.dataset_file import Exchange, Message, Sample, read_dataset, text_of
from redline.lab.client.handshake import Handshake
from redline.lab.client.history import Speller
from redline.lab.client.request_format import Conversation, Prompt, Turn
from redline.lab.client.vocabulary import Vocabulary, common_length
from redline.lab.client.workload import Workload
from redline.spec.errors import SettingError

_DEFAULT_OUTPUT_TOKENS = 256
_WARMUP_REQUESTS = _WARMUP_OUTPUT_TOKENS = 32
_WARMUP_AGENT_TOKENS = 256


class Traffic(NamedTuple):
    conversations: list[Conversation]
    shared_tokens: int  # tokens of first turns that are intended to hit the prefix cache
    skipped: list[str]  # messages about the rows of a file that were left out
    speller: Speller | None = None
    started: int = 0  # so many conversations have their first turn sent before the clock starts


def check_dataset(workload: Workload) -> None:
    """Reads the workload's file, so that a bad one is reported before a server is used."""
    if workload.from_file:
        read_dataset(workload.dataset_path or "")
    elif workload.agentic and workload.dataset_path:
        open_traces(workload)


def generate_traffic(
    workload: Workload, handshake: Handshake, vocabulary: Vocabulary, salt: int, context: int | None
) -> Traffic:
    source = _Source(workload, handshake, vocabulary, context, str(salt))
    if workload.agentic:
        traffic = source.agents()
    else:
        made = source.generate(workload.conversations)
        traffic = Traffic(made, _shared_tokens(made), source.skipped)
    conversations = traffic.conversations
    rng = random.Random(f"arrivals {workload.seed}")
    if rate := workload.request_rate:
        gaps = (rng.expovariate(rate) for _ in conversations)
        times = itertools.accumulate(gaps, initial=0.0)
        conversations = [replace(c, arrival=t) for c, t in zip(conversations, times, strict=False)]
    return traffic._replace(conversations=conversations)


def generate_warmup(
    workload: Workload, handshake: Handshake, vocabulary: Vocabulary, salt: int, context: int | None
) -> list[Conversation]:
    """Returns requests like the run's first ones, but with other words and short outputs."""
    count = workload.warmup_requests
    count = min(workload.streams, _WARMUP_REQUESTS) if count is None else count
    if workload.agentic:  # whole contexts would take minutes, and fill the server's cache
        length = min(_WARMUP_AGENT_TOKENS, (context or _WARMUP_AGENT_TOKENS) // 4)
        workload = Workload(random_input_len=length, random_output_len=length, seed=workload.seed)
    source = _Source(workload, handshake, vocabulary, context, f"warm-up-{salt}")
    conversations = []
    for each in source.generate(count):
        turn = replace(
            each.turns[0], max_tokens=min(each.turns[0].max_tokens, _WARMUP_OUTPUT_TOKENS)
        )
        conversations.append(replace(each, turns=[turn]))
    return conversations


class _Source:
    """Makes conversations from two random generators: one for shapes, and one for words."""

    def __init__(
        self,
        workload: Workload,
        handshake: Handshake,
        vocabulary: Vocabulary,
        context: int | None,
        salt: str,
    ) -> None:
        self._workload = workload
        self._handshake = handshake
        self._vocabulary = vocabulary
        self._context = context
        self._salt = salt
        self._shapes = random.Random(f"shapes {workload.seed}")
        self._words = random.Random(f"words {workload.seed} {salt}")
        self.skipped: list[str] = []

    def generate(self, count: int) -> list[Conversation]:
        workload = self._workload
        if workload.from_file:
            made = list(itertools.islice(self._from_file(), count))
        elif workload.shares_prefixes:
            made = self._with_shared_prefixes(count)
        else:
            lengths = workload.random_input_len, workload.random_output_len
            made = [
                Conversation(self._turns(*lengths, workload.random_range_ratio))
                for _ in range(count)
            ]
        return self._with_adapters(made) if workload.lora_name else made

    def agents(self) -> Traffic:
        made, started, skipped = write_scripts(self._workload, self._context)
        made = self._with_adapters(made) if self._workload.lora_name else made
        speller = self._vocabulary.speller(self._words, self._handshake.ids, self._handshake.scale)
        return Traffic(made, 0, skipped, speller, started)

    def _length(self, most: int, ratio: float) -> int:
        return self._shapes.randint(max(int(most * ratio), 1), most)

    def _prompt(self, tokens: int, overhead: int = 0) -> Any:
        """Returns a prompt that the server counts as `tokens`, with the `overhead` that it adds."""
        if self._handshake.ids:
            return self._vocabulary.ids(self._words, tokens)
        length = math.floor((tokens - overhead) / self._handshake.scale + 1e-9)
        return self._vocabulary.text(self._words, max(length, 1))

    def _turns(self, prompt_tokens: int, output_tokens: int, ratio: float) -> list[Turn]:
        turns = []
        for number in range(self._workload.turns):
            length = self._length(prompt_tokens, ratio)
            prompt = self._prompt(length, 0 if number else self._handshake.overhead)
            turns.append(Turn(prompt, length, self._length(output_tokens, ratio)))
        return turns

    def _with_shared_prefixes(self, count: int) -> list[Conversation]:
        workload, ratio = self._workload, self._workload.gsp_range_ratio
        size, kinds = workload.gsp_prompts_per_group, workload.gsp_num_groups
        groups = [index // size % kinds for index in range(count)]
        if not workload.gsp_ordered:
            self._shapes.shuffle(groups)
        prefixes, conversations = {}, []
        for group in groups:
            if group not in prefixes:
                length = self._length(workload.gsp_system_prompt_len, ratio)
                prefixes[group] = self._prompt(length), length
            prefix, length = prefixes[group]
            first, *rest = self._turns(workload.gsp_question_len, workload.gsp_output_len, ratio)
            first = Turn(prefix + first.prompt, length + first.prompt_tokens, first.max_tokens)
            key = f"{self._salt}_{group}" if workload.gsp_send_routing_key else None
            conversations.append(Conversation([first, *rest], routing_key=key))
        return conversations

    def _from_file(self) -> Iterator[Conversation]:
        """Yields the file's rows in shuffled order, and repeats them without end.

        Each pass puts a new random tag before the prompts, so that it gets no cache hits from
        another.
        """
        path = self._workload.dataset_path or ""
        dataset = read_dataset(path)
        self.skipped = list(dataset.warnings)
        samples = self._shapes.sample(dataset.samples, len(dataset.samples))
        limit = min(
            filter(None, (self._workload.sharegpt_context_len, self._context)), default=math.inf
        )
        while samples:
            tag = "" if self._salt == "0" else f"{self._words.randrange(10**5, 10**6)}: "
            fitting = []
            for seen, sample in enumerate(samples, 1):
                turns = self._sample_turns(sample, tag, limit)
                if turns:
                    fitting.append(sample)
                    chat = self._handshake.request_format.api == "chat"
                    yield Conversation(turns, fields=sample.fields if chat else {})
                else:
                    long = f"rows of over {limit} tokens were left out ({seen - len(fitting)})"
                    self.skipped = [*dataset.warnings, f"{path}: {long}"]
            samples = fitting
        raise SettingError(f"no row of {path} fits in {limit} tokens; lower --sharegpt-output-len")

    def _sample_turns(self, sample: Sample, tag: str, limit: float) -> list[Turn]:
        workload = self._workload
        whole = sample.is_request and workload.turns == 1
        exchanges = [sample.as_one_exchange()] if whole else sample.exchanges[: workload.turns]
        turns: list[Turn] = []
        tokens = self._handshake.overhead
        for exchange in exchanges:
            prompt, length = self._file_prompt(exchange, "" if turns else tag, bool(turns))
            replied = self._vocabulary.count(exchange.reply or "") or _DEFAULT_OUTPUT_TOKENS
            wanted = workload.sharegpt_output_len or sample.max_tokens or replied
            # Without a tokenizer the length is a guess, so double it in case the text is dense.
            tokens += wanted + length * (1 if self._vocabulary.has_tokenizer else 2)
            if tokens > limit:
                break
            turns.append(Turn(prompt, length, wanted))
        return turns

    def _file_prompt(self, exchange: Exchange, tag: str, later: bool) -> tuple[Prompt, int]:
        messages = list(exchange.messages)
        messages[0] = _wrapped(messages[0], tag, "")
        messages[-1] = _wrapped(messages[-1], "", self._workload.prompt_suffix)
        text = "\n\n".join(map(text_of, messages))
        if self._handshake.request_format.api == "chat":
            return messages, self._vocabulary.count(text)
        if self._workload.apply_chat_template:
            text = self._vocabulary.render_chat([m | {"content": text_of(m)} for m in messages])
        return ("\n\n" + text if later else text), self._vocabulary.count(text)

    def _with_adapters(self, conversations: list[Conversation]) -> list[Conversation]:
        names, kind = self._workload.lora_name, self._workload.lora_request_distribution
        alpha = self._workload.lora_zipf_alpha if kind == "skewed" else 1
        weights = [alpha**-rank for rank in range(len(names))]
        chosen = []
        for index, each in enumerate(conversations):
            made = self._shapes.choices(names, weights)[0]
            name = names[index % len(names)] if kind == "distinct" else made
            model = {} if self._handshake.request_format.api == "generate" else {"model": name}
            chosen.append(replace(each, fields={**each.fields, **model, "lora_path": name}))
        return chosen


def _wrapped(message: Message, before: str, after: str) -> Message:
    """Returns the message with text added before and after its content."""
    content = message["content"]
    if not isinstance(content, list):
        return message | {"content": f"{before}{content or ''}{after}"}
    first, last = ([{"type": "text", "text": text}] if text else [] for text in (before, after))
    return message | {"content": [*first, *content, *last]}


def _shared_tokens(conversations: list[Conversation]) -> int:
    """Returns how many prompt tokens a prefix cache should find, by the workload's design.

    In sorted order, a prompt's longest shared prefix is with a neighbour. A prompt that is repeated
    whole does not count, since the `cache-hits` warning is meant to catch that.
    """
    tokens = {
        _sort_key(each.turns[0].prompt): each.turns[0].prompt_tokens for each in conversations
    }
    shares = (
        tokens[text] * common_length(earlier, text) / len(text)
        for earlier, text in itertools.pairwise(sorted(tokens))
    )
    return round(sum(shares))


def _sort_key(prompt: Any) -> Any:
    """Returns the prompt as text or a tuple of ids, so that it can be hashed and sorted."""
    if isinstance(prompt, str):
        return prompt
    return tuple(prompt) if isinstance(prompt[0], int) else "\n".join(map(text_of, prompt))
