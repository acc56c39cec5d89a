"""Checks prompts and sampling parameters against the model, for every wire format alike."""

import copy
import dataclasses
import hashlib
import logging
import random
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from msgspec.structs import replace

from redline.engine.frontend import fields
from redline.engine.frontend.cache_salt import caller_scope
from redline.engine.frontend.constraints import (
    WrittenGrammar,
    constraint_fields,
    read_constraint,
    write_grammar,
)
from redline.engine.frontend.defaults import (
    KEEP_STOP_SPELLINGS,
    LIMIT_SPELLINGS,
    SEED_SPELLINGS,
    read_defaults,
)
from redline.engine.frontend.fields import Fields
from redline.engine.frontend.images.loader import ImageLoader, Picture, RequestImages
from redline.engine.frontend.images.prompt import ImagePrompt, places_of
from redline.engine.frontend.images.sources import BadImage, Source
from redline.engine.frontend.reasoning import read_budget
from redline.engine.frontend.request_state import RequestState, TextRules
from redline.engine.launch import Launch, end_ids, tokenizer_folder
from redline.engine.logs import warn_once
from redline.spec.cancellation import check_cancelled
from redline.spec.errors import CheckpointError, ContextLengthError, RequestError, SettingError
from redline.spec.sampling import MAX_LOGIT_BIASES, MAX_STOP_IDS, MAX_TOP_LOGPROBS, Sampling
from redline.text.chat_template import ChatTemplate, load_chat_template
from redline.text.compiling import validate
from redline.text.grammar import Grammar
from redline.text.incremental.cache import TokenCache
from redline.text.lark import Spacing
from redline.text.reasoning_marks import ReasoningMarks
from redline.text.reply_parser import ReplyForm
from redline.text.template_traits import Traits
from redline.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

MAX_CHOICES = 128
MAX_SEQUENCES = 4096  # in one request: its prompts times their choices
MAX_REQUEST_IMAGES = 4096  # in all the prompts of a batch
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_RID_LENGTH = 256
MAX_NAME_LENGTH = 4096
_MAX_INT = 2**63 - 1
_GREEDY_BELOW = 1e-6  # a smaller temperature or top-p means greedy, and would break fp32


@dataclass(frozen=True, slots=True)
class Params:
    """Sampling parameters, checked as far as they can be without the prompt."""

    sampling: Sampling
    rules: TextRules
    choices: int  # `n`
    seeded: bool  # whether `sampling.seed` was given, rather than left to chance
    needed: int  # new tokens that must fit in the context, or the request is refused
    needed_by: str | None  # the field that asked for that many, which the refusal names

    def with_budget(self, budget: int | None) -> "Params":
        """Returns a copy that ends the reasoning after so many tokens. -1 is no limit."""
        if budget is None or budget < 0:
            return self
        return dataclasses.replace(self, rules=dataclasses.replace(self.rules, budget=budget))

    def shrinkable(self) -> "Params":
        """Returns a copy whose token limit shrinks to fit the context, as a default one does."""
        return dataclasses.replace(self, needed=min(self.needed, 1), needed_by=None)


class InputProcessor:
    """Turns the fields of a request into checked token ids and sampling parameters.

    It owns the tokenizer, the chat template and the request defaults. Every wire format calls it,
    from the event loop or from threads. The core trusts what it returns, so every limit on a
    sequence must be checked here.
    """

    def __init__(self, launch: Launch) -> None:
        settings = launch.settings
        self.vocab = launch.shape.vocab
        self.max_top_logprobs = min(MAX_TOP_LOGPROBS, self.vocab)
        self.tokenizer: Tokenizer | None = None
        self.template: ChatTemplate | None = None
        self.why_no_tokenizer = "--skip-tokenizer-init is set"
        if not settings.skip_tokenizer_init:
            folder = tokenizer_folder(launch)
            self.why_no_tokenizer = f"{folder} has no tokenizer.json"
            if (folder / "tokenizer.json").exists():
                self.tokenizer = Tokenizer(folder)
                self.template = load_chat_template(
                    folder, self.tokenizer, settings.chat_template, launch.shape.family
                )
            elif settings.load_format != "dummy":
                raise CheckpointError(
                    f"{self.why_no_tokenizer}; give --tokenizer-path, or --skip-tokenizer-init "
                    "to serve token ids"
                )

        self._tokens = TokenCache(self.tokenizer) if self.tokenizer else None
        self._keeps_prompts = not settings.disable_radix_cache
        self._scope: bytes | None = None  # see `for_caller`
        self.api_key = ""  # the caller's, in such a copy

        template = self.template
        self.traits = template.traits if template else Traits(variables=frozenset())
        self.tool_call_parser = settings.tool_call_parser or (
            template.tool_call_parser if template else None
        )
        self.reasoning_parser = settings.reasoning_parser or (
            "think" if template and template.reasons else None
        )
        self.spacing = Spacing(
            settings.constrained_json_whitespace_pattern,
            settings.constrained_json_disable_any_whitespace,
        )
        if self.spacing.pattern:
            grammar = Grammar(self.spacing)
            if fault := validate(grammar.finish(grammar.json({"type": "object"}))):
                raise SettingError(f"--constrained-json-whitespace-pattern cannot be used: {fault}")
        self._eos_ids = end_ids(launch, self.tokenizer)
        self.max_length: int = min(settings.context_length, settings.max_total_tokens)
        is_cut = self.max_length < settings.context_length
        self._why_limited = ", which is all that the KV cache holds" if is_cut else ""
        self.images: ImageLoader | None = None
        if vision := launch.shape.loaded_vision:
            self.images = ImageLoader(vision, settings.allowed_media_domains or (), self.max_length)
        self.why_no_vision = launch.shape.why_no_vision
        if launch.shape.vision:
            self.why_no_vision = (
                settings.origins["language_only"].reason or "--language-only is set"
            )
        self._found: RequestImages = {}
        self._priority = 0
        self._priority_sign = 0  # a request's priority is multiplied by it, so that higher is first
        if settings.enable_priority_scheduling:
            self._priority_sign = -1 if settings.schedule_low_priority_values_first else 1
        self._seeds = random.Random(settings.random_seed)
        self.defaults = read_defaults(launch, self.traits, lambda own: self._params(own, own, None))
        logger.info("%s", self.defaults.line())

    def for_caller(
        self, given: Fields, api_key: str = "", found: RequestImages | None = None
    ) -> "InputProcessor":
        """Returns a copy for one request, which tokenizes only what its caller has not sent before.

        As in the prefix cache, a caller is a key and the salts in `given`. A request that is read
        again after `ImagesPending` must bring the same `found`.
        """
        own = copy.copy(self)
        own.api_key, own._found = api_key, {} if found is None else found
        own._priority = self._priority_sign * given.integer("priority", 0, -_MAX_INT, _MAX_INT)
        if given.get("priority") and not self._priority_sign:
            warn_once("A request's priority has no effect without --enable-priority-scheduling.")
        own._scope = caller_scope(given, api_key) if self._keeps_prompts else None
        return own

    def forget_prompts(self) -> None:
        if self._tokens:
            self._tokens.clear()
        if self.images:
            self.images.forget()

    def need_tokenizer(self, field: str) -> Tokenizer:
        if self.tokenizer is None:
            raise RequestError(
                field, f"needs a tokenizer, but {self.why_no_tokenizer}; use token ids"
            )
        return self.tokenizer

    def text_prompt(
        self, field: str, text: Any, *, add_special_tokens: bool = True
    ) -> Sequence[int]:
        check_cancelled()
        text = fields.string(field, text)
        self.need_tokenizer(field)
        if not text:
            raise RequestError(field, "is empty")
        assert self._tokens
        ids = self._tokens.encode(
            text, self._scope, self.max_length, add_special_tokens=add_special_tokens
        )
        if ids is None:
            raise self.overflow(field, f"{len(text)} characters are over {self.max_length} tokens")
        self._check_length(field, len(ids))
        if (highest := np.frombuffer(ids, np.int32).max()) >= self.vocab:
            raise RequestError(field, f"holds token {highest}, which the model does not have")
        return ids

    def id_prompt(self, field: str, ids: Any) -> Sequence[int]:
        check_cancelled()
        if fields.is_list(ids):
            self._check_length(field, len(ids))
        return fields.token_ids(field, ids, self.vocab, self.max_length)

    def read_images(self, prompts: Sequence[Sequence[Source]]) -> list[list[Picture | BadImage]]:
        """Takes each prompt's images, once `check_image_count` has passed. See `ImagesPending`."""
        assert self.images
        return self.images.read(prompts, self._scope, self._found)

    def check_image_count(self, field: str, counts: Sequence[int]) -> None:
        """Too many in one prompt is an overflow, so that an agent compacts its history."""
        if not self.images:
            raise RequestError(field, f"this image cannot be read, because {self.why_no_vision}")
        if (count := max(counts)) > (most := self.images.spec.max_images):
            raise ContextLengthError(field, f"{count} images > {most} maximum")
        if sum(counts) > MAX_REQUEST_IMAGES:
            raise RequestError(field, f"a request may hold {MAX_REQUEST_IMAGES} images in all")

    def image_prompt(
        self, field: str, ids: Sequence[int], pictures: Sequence[Picture], ordinals: Sequence[int]
    ) -> ImagePrompt:
        """Gives each picture its tokens, in the place of the image token with that ordinal."""
        self._check_length(field, len(ids) + sum(picture.tokens - 1 for picture in pictures))
        assert self.images
        token = self.images.spec.token
        return ImagePrompt.of(ids, token, pictures, places_of(field, ids, token, ordinals))

    def params(self, given: Fields, default_limit: int | None, budget: int | None = None) -> Params:
        """Reads the sampling parameters and any grammar, on a route other than chat.

        `default_limit` is the route's default for max_new_tokens; None is the whole context.
        `budget` is one for reasoning, which comes before any in `given`.
        """
        params = self._params(given, self.defaults.fill(given, chat=False), default_limit)
        grammar = write_grammar(partial(read_constraint, constraint_fields(given)), self.spacing)
        params = params.with_budget(read_budget(given) if budget is None else budget)
        if params.rules.budget is not None:
            self.need_tokenizer(given.path("thinking_token_budget"))
            if grammar:  # outside of chat, it holds from the first token on
                raise RequestError(grammar.field, "can follow a reasoning budget only in chat")
        return self.constrain(params, grammar) if grammar else params

    def chat_params(self, given: Fields, form: ReplyForm | None) -> Params:
        """Reads chat's sampling parameters, but no grammar. `form` says how to parse the reply."""
        return self._params(given, self.defaults.fill(given, chat=True), None, form)

    def constrain(self, params: Params, grammar: WrittenGrammar) -> Params:
        """Adds a grammar. It ends the reply with EOS, so EOS stops even under `ignore_eos`."""
        self.need_tokenizer(grammar.field)
        stop_ids = tuple(sorted({*params.sampling.stop_ids, *self._eos_ids}))
        if len(stop_ids) > MAX_STOP_IDS:
            raise RequestError("stop_token_ids", f"may be {MAX_STOP_IDS}, with the EOS ids")
        return dataclasses.replace(
            params,
            sampling=replace(params.sampling, grammar=grammar.source, stop_ids=stop_ids),
            rules=dataclasses.replace(
                params.rules, grammar_field=grammar.field, looser_grammar=grammar.looser
            ),
        )

    def _params(
        self, own: Fields, given: Fields, default_limit: int | None, form: ReplyForm | None = None
    ) -> Params:
        """`own` is the request as it came, and `given` the same with the server's defaults."""
        limit = given.spelling(*LIMIT_SPELLINGS)
        most = given.integer(limit, default_limit or self.max_length, 0, _MAX_INT)
        limited = own.get(limit) is not None
        least_field = given.spelling("min_new_tokens", "min_tokens")
        least = given.integer(least_field, 0, 0, most if limited else self.max_length)
        seed = given.spelling(*SEED_SPELLINGS)
        temperature = given.number("temperature", 1.0, 0, 1e6)
        top_k = given.integer("top_k", 0, -1, _MAX_INT)
        top_p = given.number("top_p", 1.0, 0, 1)
        greedy = min(temperature, top_p) < _GREEDY_BELOW
        sampling = Sampling(
            max_new_tokens=max(most, least),
            min_new_tokens=least,
            temperature=0.0 if greedy else temperature,
            top_k=top_k if 0 < top_k < self.vocab else 0,
            top_p=1.0 if greedy else top_p,
            min_p=given.number("min_p", 0.0, 0, 1),
            repetition_penalty=given.number("repetition_penalty", 1.0, 0.01, 100),
            frequency_penalty=given.number("frequency_penalty", 0.0, -2, 2),
            presence_penalty=given.number("presence_penalty", 0.0, -2, 2),
            logit_bias=self._logit_bias(given),
            seed=given.integer(seed, 0, -(2**63), 2**64 - 1) % 2**64,
            stop_ids=self._stop_ids(given),
            priority=self._priority,
        )
        rules = TextRules(
            stops=self._stops(given),
            keep_stop=any(map(given.flag, KEEP_STOP_SPELLINGS)),
            skip_special_tokens=given.flag("skip_special_tokens", True),
            form=form,
        )
        return Params(
            sampling,
            rules,
            choices=given.integer("n", 1, 1, MAX_CHOICES),
            seeded=given.get(seed) is not None,
            needed=most if limited else max(least, 1),
            needed_by=given.path(limit if limited else least_field) if limited or least else None,
        )

    def sequences(
        self,
        rids: Sequence[str],
        first_index: int,
        field: str,
        prompt: Sequence[int],
        params: Params,
        **scoring: Any,
    ) -> list[RequestState]:
        """Makes one sequence for each choice.

        `field` names the prompt in errors, and `scoring` holds the logprob fields of `Sampling`.
        """
        available = self.max_length - len(prompt)
        if params.needed > available:
            raise self._no_room(params.needed_by or field, len(prompt), params.needed)
        seed = params.sampling.seed if params.seeded else self._seeds.getrandbits(64)
        most = min(params.sampling.max_new_tokens, available)
        sampling = replace(params.sampling, max_new_tokens=most, **scoring)
        pictures: Sequence[Picture] = ()
        if isinstance(prompt, ImagePrompt):
            sampling, pictures = replace(sampling, images=prompt.spans), prompt.pictures
        packed = array("i", prompt)  # a list of ints would take nine times the memory
        marks = None
        if self.tokenizer and params.rules.budget is not None and not params.rules.form:
            marks = ReasoningMarks(self.tokenizer, packed)
        sequences = [
            RequestState(
                rid,
                first_index + choice,
                packed,
                replace(sampling, seed=_choice_seed(seed, choice)),
                params.rules,
                self.tokenizer,
                marks,
            )
            for choice, rid in enumerate(rids)
        ]
        for sequence in sequences:
            sequence.asked_tokens, sequence.pictures = params.needed, pictures
        return sequences

    def overflow(self, field: str, excess: str) -> ContextLengthError:
        return ContextLengthError(field, excess + self._why_limited, self.max_length)

    def _no_room(self, field: str, length: int, needed: int) -> RequestError:
        """If no prompt could be short enough, it is no overflow: an agent would compact in vain."""
        if (most := self.max_length - needed) < 1:
            holds = f"the context holds {self.max_length} tokens{self._why_limited}"
            return RequestError(field, f"must leave room for the prompt, but {holds}")
        total = f"with {needed} new tokens the total must be at most {self.max_length}"
        return self.overflow(field, f"{length} tokens > {most} maximum, since {total}")

    def _check_length(self, field: str, length: int) -> None:
        if not length:
            raise RequestError(field, "is empty")
        if length > self.max_length:
            raise self.overflow(field, f"{length} tokens > {self.max_length} maximum")

    def _stop_ids(self, given: Fields) -> tuple[int, ...]:
        ids = set() if given.flag("ignore_eos") else set(self._eos_ids)
        if (extra := given.get("stop_token_ids")) is not None:
            extra = list(extra) if isinstance(extra, set | frozenset) else extra
            most = MAX_STOP_IDS - len(ids)
            ids.update(fields.token_ids(given.path("stop_token_ids"), extra, self.vocab, most))
        return tuple(sorted(ids))

    def _stops(self, given: Fields) -> tuple[str, ...]:
        field, value = given.path("stop"), given.get("stop")
        if value is None:
            return ()
        listed = [value] if isinstance(value, str) else fields.sequence(field, value, MAX_STOPS)
        stops = tuple(stop for stop in (fields.string(field, entry) for entry in listed) if stop)
        if any(len(stop) > MAX_STOP_LENGTH for stop in stops):
            raise RequestError(field, f"a stop string may have {MAX_STOP_LENGTH} characters")
        if stops:
            self.need_tokenizer(field)
        return stops

    def _logit_bias(self, given: Fields) -> tuple[tuple[int, float], ...]:
        field, entries = given.path("logit_bias"), given.object("logit_bias").values
        if len(entries) > MAX_LOGIT_BIASES:
            raise RequestError(
                field, f"has {len(entries)} entries, and the limit is {MAX_LOGIT_BIASES}"
            )
        biases = {}
        for key, bias in entries.items():
            spelled = isinstance(key, str) and key.isdecimal() and len(key) < 20
            token = fields.integer(f"{field} key", int(key) if spelled else key, 0, self.vocab - 1)
            biases[token] = fields.number(f"{field}[{token}]", bias, -1e9, 1e9)
        return tuple(biases.items())


def model_name(given: Fields, default: str) -> str:
    """Any name is accepted. Its length is limited because each event of a stream repeats it."""
    name = given.string("model")
    if len(name) > MAX_NAME_LENGTH:
        raise RequestError("model", f"may have {MAX_NAME_LENGTH} characters")
    return name or default


def request_id(field: str, value: Any) -> str:
    rid = fields.string(field, value)
    if not 0 < len(rid) <= MAX_RID_LENGTH:
        raise RequestError(field, f"must have 1 to {MAX_RID_LENGTH} characters")
    return rid


def rid_or(given: Fields, default: str) -> str:
    return default if given.get("rid") is None else request_id("rid", given.get("rid"))


def _choice_seed(seed: int, choice: int) -> int:
    """The first choice keeps the seed. Others hash it, so that seeds 1 and 2 share no choice."""
    if choice == 0:
        return seed
    return int.from_bytes(hashlib.blake2b(f"{seed} {choice}".encode(), digest_size=8).digest())
