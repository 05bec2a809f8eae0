"""Tools that a request offers, and the calls that the model makes."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from vlm_pipeline.answers import Answer, Chunk
from vlm_pipeline.errors import InputError
from vlm_pipeline.messages import ToolCall, ToolFormat
from vlm_pipeline.options.generation import GenerationOptions
from vlm_pipeline.ui.server.failures import Json
from vlm_pipeline.ui.server.fitting import RequestMessage

_OPENING = "<tool_call>"
_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)
_FUNCTION = re.compile(r"<function=([^>]+)>(.*)</function>", re.DOTALL)
_PARAMETER = re.compile(r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>", re.DOTALL)


@dataclass(frozen=True, kw_only=True)
class CallingAnswer(Answer):
    calls: tuple[ToolCall, ...]


def calls_of(answer: Answer) -> tuple[ToolCall, ...]:
    return answer.calls if isinstance(answer, CallingAnswer) else ()


@dataclass(frozen=True)
class Tools:
    functions: tuple[Json, ...] = ()  # each with a name, and perhaps a description and parameters
    is_forced: bool = False
    allows_several: bool = True
    format: ToolFormat | None = None  # the model's

    @classmethod
    def read(
        cls,
        tools: Sequence[Json],
        choice: str | Json,
        allows_several: bool,
        format: ToolFormat | None,
        notes: list[str],
    ) -> "Tools":
        """Takes the nested form of chat completions and the flat one of responses."""
        functions = [each.get("function", each) for each in tools if each.get("type", "function") == "function"]
        if not all(isinstance(each, dict) and isinstance(each.get("name"), str) for each in functions):
            raise InputError("Each of `tools` needs a function with a `name`. Add it.")
        for function in functions:
            _check_parameters(function)
        if len(functions) < len(tools):
            notes.append("`tools` other than functions were not applied: this server has none of its own.")
        if isinstance(choice, dict):
            named = choice.get("function", choice)
            functions = [each for each in functions if isinstance(named, dict) and each["name"] == named.get("name")]
        is_forced = choice not in ("auto", "none")
        if is_forced and not (functions and (isinstance(choice, dict) or choice == "required")):
            raise InputError('`tool_choice` must be "auto", "none", "required" or name one of `tools`. Correct it.')
        if functions and choice == "auto" and format is None:
            notes.append("`tools` was not applied: this model's template takes none. A forced `tool_choice` works.")
        is_used = is_forced or (choice == "auto" and format)
        kept = [
            {key: each[key] for key in ("name", "description", "parameters") if each.get(key)} for each in functions
        ]
        return cls(tuple(kept) if is_used else (), is_forced, allows_several, format)

    def shown_in(self, turns: Sequence[RequestMessage]) -> list[RequestMessage]:
        """Without a template for them, earlier calls are shown as text, and so is a choice of functions."""
        *earlier, last = turns
        if self.format:
            return [*earlier, replace(last, tools=tuple({"type": "function", "function": f} for f in self.functions))]
        if len(self.functions) > 1:
            listing = json.dumps(self.functions, ensure_ascii=False)
            last = replace(last, parts=(*last.parts, f"\nCall one of these functions: {listing}"))
        return [
            RequestMessage(turn.role, (*turn.parts, *(json.dumps(vars(call)) for call in turn.calls)))
            for turn in (*earlier, last)
        ]

    def constrain(self, options: GenerationOptions) -> GenerationOptions:
        if not self.is_forced:
            return options
        if self._writes_only_arguments:
            return replace(options, schema=_parameters(self.functions[0]), choices=(), regex=None)
        forms = [
            {"type": "object", "required": ["name", "arguments"], "additionalProperties": False}
            | {"properties": {"name": {"const": each["name"]}, "arguments": _as_resource(_parameters(each), number)}}
            for number, each in enumerate(self.functions)
        ]
        return replace(options, schema={"anyOf": forms}, choices=(), regex=None)

    def parse(self, chunks: Iterable[Chunk]) -> Iterator[Chunk]:
        """Text from the first call on is held back, and comes with the answer as calls."""
        if not self.functions:
            yield from chunks
            return
        text, shown = "", 0
        for chunk in chunks:
            text += chunk.text
            if chunk.answer:
                answer = self._with_calls(chunk.answer)
                yield replace(chunk, text=answer.text[shown:], answer=answer)
                continue
            held = next(
                at for at in range(shown, len(text) + 1) if _OPENING.startswith(text[at:].lstrip()[: len(_OPENING)])
            )
            end = 0 if self.is_forced else held
            yield replace(chunk, text=text[shown:end])
            shown = end

    @property
    def _writes_only_arguments(self) -> bool:
        return self.format is None and len(self.functions) == 1

    def _with_calls(self, answer: Answer) -> Answer:
        if self.is_forced and answer.finish_reason == "stop":
            value = json.loads(answer.text)
            call = ToolCall(self.functions[0]["name"], value) if self._writes_only_arguments else ToolCall(**value)
            return CallingAnswer(**vars(replace(answer, text="")), calls=(call,))
        found = [self._call(body.strip()) for body in _CALL.findall(answer.text)]
        calls = tuple(filter(None, found))
        if len(calls) < answer.text.count(_OPENING):
            note = "The model began a tool call that cannot be read, so it is left in the text."
            return replace(answer, notes=(*answer.notes, note))
        if len(calls) > 1 and not self.allows_several:
            calls, answer = calls[:1], replace(answer, notes=(*answer.notes, "Only the first tool call was kept."))
        rest = replace(answer, text=_CALL.sub("", answer.text).rstrip())
        return CallingAnswer(**vars(rest), calls=calls) if calls else answer

    def _call(self, body: str) -> ToolCall | None:
        known = {each["name"]: _parameters(each).get("properties") for each in self.functions}
        if (function := _FUNCTION.fullmatch(body)) and function[1] in known:
            arguments = _PARAMETER.findall(function[2])
            return ToolCall(function[1], {name: _typed(text, name, known[function[1]]) for name, text in arguments})
        with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
            value = json.loads(body)
            if value["name"] in known and isinstance(arguments_given := value.get("arguments", {}), dict):
                return ToolCall(value["name"], arguments_given)
        return None


def _parameters(function: Json) -> Json:
    return {"type": "object", **function.get("parameters", {"additionalProperties": False})}


def _as_resource(schema: Json, number: int) -> Json:
    """With an `$id`, a schema inside another is the root of its own references, so each tool keeps its definitions."""
    own = {key: value for key, value in schema.items() if key != "$schema"}  # older drafts read `$id` differently
    return own | {"$id": f"urn:tool:{number}"}


def _check_parameters(function: Json) -> None:
    parameters = function.get("parameters") or {}
    if not isinstance(parameters, dict):
        raise InputError("The `parameters` of `tools` must be a JSON Schema object. Correct them.")
    for key in ("$defs", "definitions"):
        if not isinstance(parameters.get(key, {}), dict):
            raise InputError(f"`{key}` in the tool {function['name'][:80]!r} must be an object. Correct or remove it.")


def _typed(text: str, name: str, properties: Any) -> Any:
    """This form writes every value as bare text, so only the schema can tell 12 from "12"."""
    schema = properties.get(name) if isinstance(properties, dict) else None
    if not (isinstance(schema, dict) and '"string"' in json.dumps([schema.get("type"), schema.get("anyOf")])):
        with suppress(ValueError, RecursionError):
            return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    return text
