"""Sends the large parts of a `Submit` only when they differ from those of the one before.

The choices of a prompt have the same prompt, and the prompts of a batch often the same grammar. So
these cross the socket once, and the core's sequences share one copy.
"""

from msgspec.structs import replace

from redline.spec.messages import Submit

# These are fields of `Sampling`.
_EMPTY = {"grammar": "", "logit_bias": (), "stop_ids": (), "probe_ids": (), "images": ()}


class SubmitRepeats:
    """Each end of the socket has one, and passes every `Submit` through it in order."""

    def __init__(self) -> None:
        self._last: Submit | None = None

    def omit(self, submit: Submit) -> Submit:
        last, self._last = self._last, submit
        if last is None:
            return submit
        same = {
            name: empty
            for name, empty in _EMPTY.items()
            if (value := getattr(submit.sampling, name)) and value is getattr(last.sampling, name)
        }
        if same:
            submit = replace(submit, sampling=replace(submit.sampling, **same), repeats=tuple(same))
        return replace(submit, prompt=b"") if submit.prompt is last.prompt else submit

    def restore(self, submit: Submit) -> Submit:
        if last := self._last:
            submit.prompt = submit.prompt or last.prompt
            if submit.repeats:
                same = {name: getattr(last.sampling, name) for name in submit.repeats}
                submit.sampling, submit.repeats = replace(submit.sampling, **same), ()
        self._last = submit
        return submit
