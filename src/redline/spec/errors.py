"""Errors that a user can fix. Each message is one line that names the cause and the remedy."""


class RedlineError(Exception):
    """Base of every error that is shown without a traceback."""


class SettingError(RedlineError):
    """A setting is invalid, or cannot work with this model or hardware."""


class CheckpointError(RedlineError):
    """A model's files are missing, damaged or not supported."""


class RequestError(RedlineError, ValueError):
    """One request is invalid. `field` is the name that the client used for the bad value."""

    code: str | None = None  # OpenAI's name for this kind of error, where clients act on it

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(f"{field}: {problem}")
        self.field = field
        self.problem = problem


class ContextLengthError(RequestError):
    """The prompt is too long, and the request would be accepted with a shorter one.

    Agents compact their history on this error. Some recognize it by its code, some by Anthropic's
    words "prompt is too long", and some by OpenAI's "maximum context length is N tokens".
    """

    code = "context_length_exceeded"

    def __init__(self, field: str, excess: str, limit: int | None = None) -> None:
        context = f". This model's maximum context length is {limit} tokens" if limit else ""
        super().__init__(field, f"prompt is too long: {excess}{context}")


class EngineError(RedlineError):
    """The engine has stopped, or could not start."""


class PeerError(EngineError):
    """A collective failed on this rank, probably because another rank has failed."""
