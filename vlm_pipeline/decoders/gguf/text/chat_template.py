"""A model's chat template, rendered as transformers renders it."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, ClassVar, NoReturn

from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser

from vlm_pipeline.decoders.gguf.text.sandbox import Sandbox
from vlm_pipeline.errors import InputError, ModelError

MAX_TEMPLATE_CHARACTERS = 200_000
_MAX_QUOTED_CHARACTERS = 200
_MAX_DATE_FORMAT_CHARACTERS = 100


class ChatTemplate:
    """Safe to share between threads."""

    def __init__(self, source: str, bos_token: str, eos_token: str) -> None:
        if len(source) > MAX_TEMPLATE_CHARACTERS:
            raise _unusable(f"it is longer than {MAX_TEMPLATE_CHARACTERS:,} characters")
        sandbox = Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag])
        sandbox.filters["tojson"] = _to_json
        sandbox.globals |= {"raise_exception": _refuse, "strftime_now": _strftime_now}
        sandbox.globals |= {"bos_token": bos_token, "eos_token": eos_token, "tools": None, "documents": None}
        self._sandbox = sandbox
        try:
            self._template = sandbox.load(source)
        except Exception as error:
            raise _unusable(error) from error

    def render(self, messages: Sequence[Mapping[str, Any]], *, enable_thinking: bool, tools: Sequence[Any] = ()) -> str:
        """The conversation, up to where the assistant's answer begins."""
        variables = {"messages": messages, "add_generation_prompt": True, "enable_thinking": enable_thinking}
        try:
            return self._sandbox.render(self._template, variables | ({"tools": tools} if tools else {}))
        except InputError:
            raise
        except Exception as error:  # a template is a program, so it can fail in any way
            raise _unusable(error) from error


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing here."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Unlike Jinja's own filter, this does not escape HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern[:_MAX_DATE_FORMAT_CHARACTERS])


def _refuse(reason: str) -> NoReturn:
    raise InputError(f"The model's chat template refuses these messages ({_quote(reason)}). Change them.")


def _unusable(reason: object) -> ModelError:
    return ModelError(
        f"The model's chat template cannot be used ({_quote(reason)}). "
        "Use another model file, or `vlm generate` with a raw prompt."
    )


def _quote(reason: object) -> str:
    text = str(reason)[:_MAX_QUOTED_CHARACTERS]
    return "".join(character if character.isprintable() else " " for character in text)
