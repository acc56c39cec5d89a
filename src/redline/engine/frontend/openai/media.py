"""Decides what becomes of a conversation's images and other media: tokens, a note or a refusal.

A client sends its whole history at every turn, so a refusal would repeat, and end the conversation.
Only the user's newest message is refused, since its author can still take the file out.
"""

import re
import secrets
from collections.abc import Callable, Sequence
from typing import NamedTuple

from redline.engine.frontend.images.loader import Picture
from redline.engine.frontend.images.sources import BadImage
from redline.engine.frontend.openai.content import Media, Part, Pieces, joined, note
from redline.spec.errors import RequestError
from redline.text.template_traits import Message

_IMAGE_ROLES = "user", "tool"  # the models were trained on no others, and templates refuse them


class Vision(NamedTuple):
    """What a model with a vision tower needs to put images into a chat's prompt."""

    read: Callable[[Sequence[Part]], Sequence[Picture | BadImage]]
    names: tuple[str, str, str]  # of the tokens before an image, for it, and after it
    numbers_them: bool  # the template would write "Picture 1: " before the first


class ShownImages(NamedTuple):
    """A prompt's images, in order. A message may hold the image token as plain text too."""

    pictures: list[Picture]
    ordinals: list[int]  # which of the prompt's image tokens each one stands for


class ChatMedia:
    """Serves one request. Each image passes through the template as a mark that no text holds."""

    def __init__(
        self, vision: Vision | None = None, why_no_vision: str = "the model cannot see"
    ) -> None:
        self._vision, self._why_no_vision = vision, why_no_vision
        self._pictures: list[Picture] = []
        self._mark = ""

    def flatten(self, messages: list[Message]) -> None:
        """Turns each content that is `Pieces` into a string."""
        if not (mixed := [each for each in messages if isinstance(each["content"], Pieces)]):
            return
        question = _newest_question(messages)
        asked = _media_in(question) if any(each is question for each in mixed) else []
        for media in asked:
            if media.kind != "image" or not self._vision:
                why = (
                    self._why_no_vision
                    if media.kind == "image"
                    else "it is neither text nor an image"
                )
                raise RequestError(media.field, f"this {media.kind} cannot be read, because {why}")
        shown: dict[int, str] = {}  # by the `id` of each image that the model sees
        left_out: dict[int, str] = {}
        if vision := self._vision:
            seen = [each for each in mixed if each["role"] in _IMAGE_ROLES]
            images = [media for each in seen for media in _media_in(each) if media.kind == "image"]
            results = vision.read([image.part for image in images])
            for image, result in zip(images, results, strict=True):
                if isinstance(result, Picture):
                    shown[id(image)] = self._marked(result, vision)
                elif any(image is each for each in asked):
                    raise RequestError(image.field, f"this image cannot be read, because {result}")
                else:
                    left_out[id(image)] = note("image", str(result))
        for message in mixed:
            # An image stands right beside its text, as in the template. A note is a paragraph.
            pieces = [shown.get(id(piece), piece) for piece in message["content"]]
            message["content"] = joined(pieces, left_out)

    def unmark(self, prompt: str) -> tuple[str, ShownImages | None]:
        """Puts the image token in each mark's place. A template may have dropped some."""
        if not (self._pictures and self._vision):
            return prompt, None
        token, shown, count = self._vision.names[1], ShownImages([], []), 0
        cut = re.split(rf"{self._mark}(\d+);", prompt)
        for text, number in zip(cut[::2], cut[1::2], strict=False):
            count += text.count(token)
            shown.pictures.append(self._pictures[int(number)])
            shown.ordinals.append(count)
            count += 1
        return token.join(cut[::2]), shown if shown.pictures else None

    def _marked(self, picture: Picture, vision: Vision) -> str:
        self._mark = self._mark or f"image{secrets.token_hex(12)}x"
        self._pictures.append(picture)
        label = f"Picture {len(self._pictures)}: " if vision.numbers_them else ""
        return f"{label}{vision.names[0]}{self._mark}{len(self._pictures) - 1};{vision.names[2]}"


def _media_in(message: Message) -> list[Media]:
    return [piece for piece in message["content"] if isinstance(piece, Media)]


def _newest_question(messages: list[Message]) -> Message:
    """The user's message that the model is to answer, or an empty one.

    Some agents pass a tool's image on in a user's message after the results. That is no question.
    """
    turns = [each for each in messages if each["role"] not in ("system", "developer")]
    if turns and turns[-1]["role"] == "assistant" and not turns[-1].get("tool_calls"):
        turns.pop()  # the start of the reply
    before = next((each["role"] for each in reversed(turns) if each["role"] != "user"), None)
    return turns[-1] if turns and turns[-1]["role"] == "user" and before != "tool" else {}
