"""The fields by which OpenAI's, llama.cpp's and vLLM's clients shape an answer."""

from abc import abstractmethod
from typing import Any, Literal

from pydantic import AliasChoices, Field
from starlette.responses import Response

from vlm_pipeline.errors import InputError
from vlm_pipeline.ui.server.answering import Question, ResponseFormat, answer, answering_model
from vlm_pipeline.ui.server.failures import Json
from vlm_pipeline.ui.server.models import ServedModel
from vlm_pipeline.ui.server.protocols.fields import ANY_OBJECT, Body, JsonOrItsText, SamplingFields
from vlm_pipeline.ui.server.service import AdmittedRequest


class Schema(Body):
    labels = ("name", "strict")

    value: Json | None = Field(default=None, alias="schema")  # never a string, which could name a file


class RequestedFormat(Schema):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: Schema | None = None

    def wanted(self, otherwise: Json | None = None) -> Json | None:
        if self.type == "text":
            return otherwise
        given = (self.json_schema and self.json_schema.value, self.value, otherwise)
        schema = next((each for each in given if isinstance(each, dict)), None)
        if schema is None and self.type == "json_schema":
            raise InputError("`response_format` has no schema. Put it in `json_schema.schema`.")
        return ANY_OBJECT if schema is None else schema


class StructuredOutputs(Body):
    value: JsonOrItsText | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: list[str] | None = Field(default=None, min_length=1)


class Switches(Body):
    include_usage: bool = False
    enable_thinking: bool | None = None


class ShapingFields(SamplingFields):
    """A request on any of OpenAI's routes that write an answer."""

    model: str | None = None
    stream: bool = False
    stream_options: Switches = Switches()
    limit: int | None = Field(None, validation_alias=AliasChoices("max_completion_tokens", "max_tokens", "n_predict"))
    response_format: RequestedFormat = RequestedFormat()
    json_schema: Json | None = None
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: JsonOrItsText | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = Field(None, min_length=1)

    @classmethod
    async def respond(cls, admitted: AdmittedRequest, body: Json) -> Response:
        request = cls.read(body)
        served = await answering_model(admitted, request.model)
        return await answer(admitted, request.question(served), request.reply_format(served.name))

    @abstractmethod
    def question(self, served: ServedModel) -> Question: ...

    @abstractmethod
    def reply_format(self, model: str) -> ResponseFormat: ...

    def shape(self) -> dict[str, Any]:
        """The option that the request sets, if any."""
        structured = self.structured_outputs
        given = {
            "response_format": ("schema", self.response_format.wanted(self.json_schema)),
            "guided_json": ("schema", self.guided_json),
            "guided_regex": ("regex", self.guided_regex),
            "guided_choice": ("choices", self.guided_choice),
            "structured_outputs.json": ("schema", structured.value or (ANY_OBJECT if structured.json_object else None)),
            "structured_outputs.regex": ("regex", structured.regex),
            "structured_outputs.choice": ("choices", structured.choice),
        }
        used = {name: each for name, each in given.items() if each[1] is not None}
        first, *others = used or [""]
        if clash := next((name for name in others if used[name] != used[first]), None):
            raise InputError(f"`{first}` and `{clash}` both shape the answer. Send only one.")
        return dict(used.values())
