"""What the OpenAI and Ollama request bodies have in common."""

import json
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, BeforeValidator, ValidationError, model_validator

from vlm_pipeline.errors import InputError
from vlm_pipeline.messages import Role
from vlm_pipeline.options.generation import GenerationOptions
from vlm_pipeline.ui.server.failures import Json
from vlm_pipeline.ui.server.fitting import RequestMessage
from vlm_pipeline.ui.server.pictures import Picture
from vlm_pipeline.ui.server.service import Service

ANY_OBJECT = {"type": "object"}

# Known fields that cannot be honoured, each with the values that ask for nothing.
# Going on without one of these would give the client something other than it relies on.
_REFUSED: dict[str, tuple[object, ...]] = {
    "n": (1,),
    "tool_choice": ("auto", "none"),
    "function_call": ("auto", "none"),
    "logprobs": (),
    "audio": (),
    "grammar": (),
    "suffix": (),
    "template": (),
    "context": (),
}
# Without one of these the answer is still of use, and chat programs send them unasked.
_NOTED: dict[str, tuple[object, ...]] = {
    "tools": (),
    "functions": (),
    "logit_bias": (),
    "reasoning_effort": ("none",),
    "repeat_last_n": (64,),
    "typical_p": (1,),
    "tfs_z": (1,),
}
_IN_JSON_TERMS = {"tuple_type": "Input should be a list"}
_IN_JSON_TERMS |= dict.fromkeys(("model_type", "dict_type"), "Input should be an object")
_ROLES: dict[str, Role] = {"developer": "system", "function": "tool"}


def _listed(value: object) -> object:
    return value if isinstance(value, list) else [value]


OneOrMany = BeforeValidator(_listed)


class Body(BaseModel):
    """Unknown fields are ignored, and null is the same as absent."""

    misplaced: ClassVar[tuple[str, ...]] = ()  # where other routes take a question or images

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        return {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else given

    @classmethod
    def read(cls, body: Json) -> Self:
        for name in filter(body.get, cls.misplaced):
            place = "`prompt` and `images`" if name == "messages" else "`messages`"
            raise InputError(f"This route does not read `{name}`. Put its contents in {place}.")
        try:
            return cls.model_validate(body)
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            cause = _IN_JSON_TERMS.get(first["type"], first["msg"])
            raise InputError(f"{'.'.join(map(str, first['loc']))}: {cause}. Correct the request.") from None


class BaseMessage(Body):
    role: Annotated[Role, BeforeValidator(lambda role: _ROLES.get(str(role), role))]
    tool_calls: list[Json] = []

    def turn(self, *parts: str | Picture) -> RequestMessage:
        """Calls that another model made earlier in the conversation are shown as text."""
        return RequestMessage(self.role, (*filter(None, parts), *map(json.dumps, self.tool_calls)))


class SamplingFields(Body):
    """Named as in `GenerationOptions`, which checks the ranges. Only the fields that were sent are used."""

    temperature: float = 0
    top_k: int = 0
    top_p: float = 0
    min_p: float = 0
    repeat_penalty: float = 0
    frequency_penalty: float = 0
    presence_penalty: float = 0
    mirostat: int = 0
    mirostat_tau: float = 0
    mirostat_eta: float = 0
    seed: int = 0
    stop: Annotated[list[str], OneOrMany] = []

    def over_defaults(
        self, service: Service, limit: int | None, schema: Json | None, thinking: bool | None
    ) -> GenerationOptions:
        given = self.model_dump(include=set(SamplingFields.model_fields), exclude_unset=True)
        # To llama.cpp and Ollama, -1 means no seed, no top-k and no limit.
        if self.seed == -1:
            given["seed"] = None
        if self.top_k == -1:
            given["top_k"] = 0
        if limit is not None:
            given["max_new_tokens"] = service.context_length if limit < 0 else limit
        if self.stop:
            given["stop"] = tuple(filter(None, self.stop))
        if schema is not None:
            given |= {"schema": schema, "choices": (), "enable_thinking": False}
        if thinking is not None:
            given["enable_thinking"] = thinking
        return replace(service.generation, **given)


def check_unsupported(body: Json) -> list[str]:
    """Refuse what must not be skipped, and return a note for each other field that has no effect."""

    def asked(table: dict[str, tuple[object, ...]]) -> list[str]:
        return [name for name, harmless in table.items() if body.get(name) and body[name] not in harmless]

    for name in asked(_REFUSED):
        allowed = " or ".join(map(json.dumps, _REFUSED[name]))
        raise InputError(f"This server cannot honour `{name}`. Leave it out{allowed and f', or send {allowed}'}.")
    return [f"`{name}` was not applied: this server does not support it." for name in asked(_NOTED)]
