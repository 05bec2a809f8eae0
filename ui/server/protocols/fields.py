"""What the request bodies have in common."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import Field as DataclassField
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self, get_origin

from pydantic import AliasChoices, BaseModel, BeforeValidator, Field, ValidationError, create_model, model_validator

from vlm_pipeline.errors import InputError
from vlm_pipeline.messages import Role, ToolCall
from vlm_pipeline.options.fields import declared
from vlm_pipeline.options.generation import GenerationOptions
from vlm_pipeline.ui.server.failures import Json
from vlm_pipeline.ui.server.fitting import RequestMessage
from vlm_pipeline.ui.server.models import ServedModel
from vlm_pipeline.ui.server.pictures import Picture
from vlm_pipeline.ui.server.settings import NO_TOKEN_LIMIT

ANY_OBJECT = {"type": "object"}
MAX_NOTED_FIELDS = 20

# Without one of these the client would get something other than it relies on. Any other unread field is only noted.
_REFUSED = {"n", "function_call", "audio", "grammar", "guided_grammar", "suffix", "template", "context"}
_REFUSED |= {"previous_response_id", "conversation", "background", "dimensions", "file_id", "echo"}
# Values that ask for what is done anyway.
_HARMLESS: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("n", "best_of", "typical_p", "tfs_z"), (1,)),
    **dict.fromkeys(("store", "echo", "background", "truncate", "use_beam_search"), (False,)),
    "function_call": ("auto", "none"),
    "repeat_last_n": (64,),
    "truncation": ("disabled",),
    "modalities": (["text"],),
}
_IN_JSON_TERMS = {"tuple_type": "Input should be a list"}
_IN_JSON_TERMS |= dict.fromkeys(("model_type", "dict_type"), "Input should be an object")
_ROLES: dict[str, Role] = {"developer": "system", "function": "tool"}


def _listed(value: object) -> object:
    return value if isinstance(value, list) else [value]


def _parsed(value: object) -> object:
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            return json.loads(value or "{}")
    return value


OneOrMany = BeforeValidator(_listed)
JsonOrItsText = Annotated[Json, BeforeValidator(_parsed)]


class Body(BaseModel, extra="allow"):
    """Null is the same as absent. Fields that are not declared are kept, so that `notes` can name them."""

    misplaced: ClassVar[tuple[str, ...]] = ()  # where other routes take a question or images
    labels: ClassVar[tuple[str, ...]] = ("model",)  # they ask for nothing

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        return {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else given

    @classmethod
    def read(cls, body: Json) -> Self:
        for name in filter(body.get, cls.misplaced):
            place = next(each for each in ("messages", "input", "prompt") if each in cls.model_fields)
            raise InputError(f"This route does not read `{name}`. Put its contents in `{place}`.")
        try:
            return cls.model_validate(body)
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            cause = _IN_JSON_TERMS.get(first["type"], first["msg"])
            raise InputError(f"{'.'.join(map(str, first['loc']))}: {cause}. Correct the request.") from None

    def notes(self) -> list[str]:
        """One for each field that has no effect. Refuses a field that must not be skipped."""
        unread = list(dict.fromkeys(self._unread()))
        for name in (name for name in unread if name.rpartition(".")[2] in _REFUSED):
            allowed = " or ".join(map(json.dumps, _HARMLESS.get(name, ())))
            raise InputError(f"This server cannot honour `{name}`. Leave it out{allowed and f', or send {allowed}'}.")
        notes = [f"`{name[:80]}` was not applied: this server does not support it." for name in unread]
        more = [f"Nor were {len(notes) - MAX_NOTED_FIELDS} more fields."] if len(notes) > MAX_NOTED_FIELDS else []
        return notes[:MAX_NOTED_FIELDS] + more

    def _unread(self) -> Iterator[str]:
        for name, value in (self.model_extra or {}).items():
            if name not in self.labels and value not in ("", [], {}, *_HARMLESS.get(name, ())):
                yield name
        for name in type(self).model_fields:
            for each in value if isinstance(value := getattr(self, name), list | tuple) else [value]:
                yield from (f"{name}.{inner}" for inner in each._unread()) if isinstance(each, Body) else ()


class CalledFunction(Body):
    labels = ("index",)

    name: str
    arguments: JsonOrItsText = {}


class EarlierCall(Body):
    labels = ("id", "type", "index")

    function: CalledFunction


class BaseMessage(Body):
    # Templates match results to calls by their order, and leave out earlier thoughts.
    labels = ("tool_call_id", "tool_name", "thinking", "reasoning", "reasoning_content")

    role: Annotated[Role, BeforeValidator(lambda role: _ROLES.get(str(role), role))]
    tool_calls: list[EarlierCall] = []

    def turn(self, *parts: str | Picture) -> RequestMessage:
        calls = tuple(ToolCall(call.function.name, call.function.arguments) for call in self.tool_calls)
        return RequestMessage(self.role, tuple(filter(None, parts)), calls)


# Each protocol has its own way to ask for these, or none.
_NOT_SAMPLING = {"max_new_tokens", "schema", "choices", "regex", "answer_start", "draft", "logprobs", "enable_thinking"}
_REQUEST_NAMES = {
    "repeat_penalty": ("repeat_penalty", "repetition_penalty"),
    "skip_special_token": ("skip_special_tokens",),
}


def _request_field(option: "DataclassField[Any]") -> tuple[Any, Any]:
    """Make an option into a request's field. Its choices and bounds are left for its own group to check."""
    kinds: dict[Any, Any] = {Literal: str, tuple: Annotated[list[str], OneOrMany]}
    names = AliasChoices(*_REQUEST_NAMES.get(option.name, (option.name,)))
    described = Field(default=None, validation_alias=names, description=option.metadata["help"])
    return kinds.get(get_origin(option.type), option.type), described


if TYPE_CHECKING:
    _SamplingOptions = Body
else:
    _SamplingOptions = create_model(
        "SamplingOptions",
        __base__=Body,
        **{
            name: _request_field(each)
            for name, each in declared(GenerationOptions).items()
            if name not in _NOT_SAMPLING
        },
    )


class SamplingFields(_SamplingOptions):
    """The generation options that every protocol takes under their own names. Only those that were sent are used."""

    def over_defaults(self, served: ServedModel, limit: int | None, **others: Any) -> GenerationOptions:
        """`others` are options too, and None where the request is silent."""
        given = self.model_dump(include=set(SamplingFields.model_fields), exclude_unset=True)
        # To llama.cpp and Ollama, -1 means no seed, no top-k and no limit.
        if given.get("seed") == -1:
            given["seed"] = None
        if given.get("top_k") == -1:
            given["top_k"] = 0
        if limit is not None:
            given["max_new_tokens"] = NO_TOKEN_LIMIT if limit < 0 else limit
        if "stop" in given:
            given["stop"] = tuple(filter(None, given["stop"]))
        asked = {name: value for name, value in others.items() if value is not None}
        shapes = {"schema": None, "choices": (), "regex": None}
        if shapes.keys() & asked.keys():  # the request's shape replaces the server's
            unused = {} if "schema" in asked else {"extraction": "auto", "date_order": None}
            given = shapes | unused | given
        return replace(served.generation, **given | asked)


def thinking_asked(served: ServedModel, name: str, value: str | bool | None, notes: list[str]) -> bool | None:
    """For a switch that chat programs send to any model, and so is no error where it cannot apply."""
    is_on = None if value is None else value not in (False, "none")
    if is_on and not served.card.thinks:
        notes.append(f"`{name}` was not applied: this model does not think.")
        return None
    return is_on
