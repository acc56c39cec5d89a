"""The routes that only tokenize. Each takes a request's body, and returns the reply's."""

from functools import cache
from typing import Any

import numpy as np

from redline.api.anthropic.request import as_chat
from redline.api.responses.request import ResponsesRequest
from redline.api.responses.store import ResponseStore
from redline.engine.frontend import fields
from redline.engine.frontend.field_table import check_fields
from redline.engine.frontend.fields import Fields
from redline.engine.frontend.images.prompt import places_of
from redline.engine.frontend.input_processor import MAX_SEQUENCES, InputProcessor
from redline.engine.frontend.openai.call import Json
from redline.engine.frontend.openai.chat_prompt import render_chat
from redline.spec.cancellation import check_cancelled
from redline.spec.errors import RequestError

MAX_CHARACTERS = 2**23  # of all texts together
MAX_TEXT_TOKENS = 2**21  # of one text, for which the tokenizer needs up to 800 MiB
MAX_TOKENS = 2**23
MAX_TEXT_BYTES = 2**26  # that tokens may stand for


def tokenize(body: Any, processor: InputProcessor) -> Json:
    given = Fields(body)
    check_fields(given, "tokenize")
    prompt = given.get("prompt")
    if (prompt is None) == (given.get("messages") is None):
        raise RequestError("prompt", "give either prompt or messages")
    batched = fields.is_list(prompt)
    if prompt is None:
        rows = [_chat_ids(given, processor)]
    else:
        texts = fields.sequence("prompt", prompt, MAX_SEQUENCES) if batched else [prompt]
        rows = _encode("prompt", texts, processor, given.flag("add_special_tokens", True))
    columns: Json = {"tokens": rows, "count": [len(row) for row in rows]}
    if given.flag("return_token_strs"):
        name = cache(processor.need_tokenizer("return_token_strs").token_name)
        columns["token_strs"] = [[*map(name, row)] for row in rows]
    reply = {key: column if batched else column[0] for key, column in columns.items()}
    return reply | {"max_model_len": processor.max_length}


def detokenize(body: Any, processor: InputProcessor) -> Json:
    given, tokenizer = Fields(body), processor.need_tokenizer("tokens")
    listed = fields.sequence("tokens", given.get("tokens"), MAX_TOKENS)
    skip = given.flag("skip_special_tokens", True)
    batched = bool(listed) and fields.is_list(listed[0])
    rows = [
        fields.token_ids(f"tokens[{at}]" if batched else "tokens", row, processor.vocab, MAX_TOKENS)
        for at, row in enumerate(listed if batched else [listed])
    ]
    if sum(len(tokenizer.token_bytes(token)) for row in rows for token in row) > MAX_TEXT_BYTES:
        raise RequestError("tokens", f"may stand for {MAX_TEXT_BYTES} bytes of text")
    texts = [tokenizer.decode(row, skip_special_tokens=skip) for row in rows]
    return {"text": texts if batched else texts[0]}


def count_message_tokens(body: Any, processor: InputProcessor) -> Json:
    return {"input_tokens": len(_chat_ids(as_chat(Fields(body)), processor))}


def count_response_tokens(body: Any, processor: InputProcessor, store: ResponseStore) -> Json:
    request = ResponsesRequest(Fields(body), processor, store)
    ids = request.prompt().ids if request.truncates else _chat_ids(request.chat, processor)
    return {"object": "response.input_tokens", "input_tokens": len(ids)}


def _chat_ids(given: Fields, processor: InputProcessor) -> list[int]:
    chat = render_chat(given, processor)
    [ids] = _encode("messages", [chat.text], processor, chat.add_special_tokens)
    if not (chat.images and processor.images):
        return ids
    repeats = np.ones(len(ids), np.int64)
    places = places_of("messages", ids, processor.images.spec.token, chat.images.ordinals)
    repeats[places] = [picture.tokens for picture in chat.images.pictures]
    if repeats.sum() > MAX_TOKENS:
        raise RequestError("messages", f"may have {MAX_TOKENS} tokens, with those of the images")
    return np.repeat(ids, repeats).tolist()


def _encode(
    field: str, texts: list[Any], processor: InputProcessor, special: bool
) -> list[list[int]]:
    tokenizer = processor.need_tokenizer(field)
    if sum(len(fields.string(field, text)) for text in texts) > MAX_CHARACTERS:
        raise RequestError(field, f"may have {MAX_CHARACTERS} characters in all")
    rows = []
    for text in texts:
        check_cancelled()
        if len(text) > MAX_TEXT_TOKENS and tokenizer.far_exceeds(text, MAX_TEXT_TOKENS // 2):
            raise RequestError(field, f"may have {MAX_TEXT_TOKENS} tokens in one text")
        rows.append(tokenizer.encode(text, add_special_tokens=special))
    return rows
