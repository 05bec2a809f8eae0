"""Errors meant for users. Each message is one line that names the cause and the remedy."""

CLOSED = "The model has been closed. Load it again to ask more."


class VlmError(Exception):
    """Something failed while running. The base of every error meant for users."""


class InputError(VlmError, ValueError):
    """An option, prompt or file cannot be used as given."""


class ImageError(InputError):
    """An image, document or video cannot be read."""


class ModelError(InputError):
    """A model is unknown, damaged or unsupported."""


class ContextOverflowError(InputError):
    """The prompt leaves no room for an answer."""

    def __init__(self, prompt_tokens: int, context_length: int) -> None:
        super().__init__(prompt_tokens, context_length)
        self.prompt_tokens = prompt_tokens
        self.context_length = context_length

    def __str__(self) -> str:
        return (
            f"The prompt takes {self.prompt_tokens} tokens but the context holds {self.context_length}, "
            "answer included. Shorten it, send fewer images, use --detail low or raise --max-context-len."
        )
