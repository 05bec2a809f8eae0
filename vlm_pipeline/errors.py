"""Errors meant for users. Each message is one line that names the cause and the remedy.

A message refers to an option as [[detail]] or [[detail=low]], and each front end spells that in its own way.
"""

import logging
import re
from collections.abc import Callable
from typing import Self

log = logging.getLogger("vlm")

CLOSED = "The model has been closed. Load it again to ask more."
_OPTION = re.compile(r"(?<![^\s(])\[\[([a-z_]+)(?:=([^\]]+))?\]\](?![./]?\w)")

Spelling = Callable[[str, str | None], str]  # of an option, and perhaps its value


def as_keyword(option: str, value: str | None = None) -> str:
    literal = value if value is None or value.isdigit() or value == "False" else f'"{value}"'
    return f"`{option}={literal}`" if value else f"`{option}`"


def as_flag(option: str, value: str | None = None) -> str:
    name = "image" if option == "images" else option.replace("_", "-")
    return f"--no-{name}" if value == "False" else f"--{name} {value or ''}".rstrip()


def template_of(message: object) -> str:
    return str(getattr(message, "template", message))


def spell(message: object, spelling: Spelling) -> str:
    """An error, a `Notice` or a template, in a front end's terms."""
    return _OPTION.sub(lambda found: spelling(found[1], found[2]), template_of(message))


class Notice(str):
    """A note or a row's error. It reads as Python's keywords, and can be spelt again."""

    template: str

    def __new__(cls, message: object) -> Self:
        notice = super().__new__(cls, spell(message, as_keyword))
        notice.template = template_of(message)
        return notice


class VlmError(Exception):
    """Something failed while running. The base of every error meant for users."""

    @property
    def template(self) -> str:
        return super().__str__()

    @property
    def options(self) -> tuple[str, ...]:
        """The keywords that the message is about."""
        return tuple(dict.fromkeys(found[1] for found in _OPTION.finditer(self.template)))

    def __str__(self) -> str:
        return spell(self, as_keyword)


class GpuError(VlmError):
    """The GPU failed at work that the CPU can take over."""


class GpuMemoryError(GpuError):
    """The GPU ran out of memory."""


class IncompleteAnswerError(VlmError):
    """The model's answer was cut off before it met its schema or choices, or missed them."""


class InputError(VlmError, ValueError):
    """An option, prompt or file cannot be used as given."""


class ImageError(InputError):
    """An image, document or video cannot be read."""


class WrongDocumentError(InputError):
    """A file is not the kind of document that a schema describes."""


class ModelError(InputError):
    """A model is unknown, damaged or unsupported."""


class MemoryLimitError(InputError):
    """A job's models cannot be loaded within the limit on memory."""


class ContextOverflowError(InputError):
    """The prompt leaves no room for an answer."""

    def __init__(self, prompt_tokens: int, context_length: int) -> None:
        super().__init__(prompt_tokens, context_length)
        self.prompt_tokens = prompt_tokens
        self.context_length = context_length

    @property
    def template(self) -> str:
        return (
            f"The prompt takes {self.prompt_tokens} tokens but the context holds {self.context_length}, "
            "answer included. Shorten it, send fewer images, use [[detail=low]] or raise [[max_context_len]]."
        )


def notify(message: object) -> None:
    """Tell the user something that is about no single result. What is about one goes into that result's `notes`.

    This is a warning of the logger "vlm", which Python prints on stderr unless the program has set up logging.
    The command line prints it with its options spelt as flags.
    """
    log.warning(Notice(message))
