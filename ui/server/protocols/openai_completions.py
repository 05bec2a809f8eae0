"""OpenAI's completions: a raw prompt, continued."""

from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import BeforeValidator, StrictInt
from starlette.responses import Response

from vlm_pipeline.answers import Answer, Chunk, TokenLogprob
from vlm_pipeline.errors import InputError
from vlm_pipeline.messages import RawPrompt
from vlm_pipeline.ui.server.answering import Question, answer, answering_model
from vlm_pipeline.ui.server.failures import Json
from vlm_pipeline.ui.server.lifecycle import ModelRoute
from vlm_pipeline.ui.server.protocols.openai_chat import ChoicesFormat
from vlm_pipeline.ui.server.protocols.shaping import ShapingFields
from vlm_pipeline.ui.server.service import AdmittedRequest


def _several(given: Any) -> Any:
    is_one = not isinstance(given, list) or (given and isinstance(given[0], int))
    return [given] if is_one else given


RawPrompts = Annotated[list[str | tuple[StrictInt, ...]], BeforeValidator(_several)]  # texts, or lists of token ids


class CompletionRequest(ShapingFields):
    misplaced = ("messages", "images")

    prompt: RawPrompts
    logprobs: int | None = None


class TextCompletionFormat(ChoicesFormat):
    path = "/v1/completions"
    whole_kind = chunk_kind = "text_completion"
    _offset = 0

    def said(self, answer: Answer) -> Json:
        return {"text": answer.text, "logprobs": self._logprobs(answer.logprobs)}

    def newly_said(self, chunk: Chunk) -> Json:
        return {"text": chunk.text, "logprobs": self._logprobs(chunk.logprobs)}

    def _logprobs(self, logprobs: Sequence[TokenLogprob]) -> Json | None:
        offsets = []
        for each in logprobs:
            offsets.append(self._offset)
            self._offset += len(each.token)
        columns = {
            "tokens": [each.token for each in logprobs],
            "token_logprobs": [each.logprob for each in logprobs],
            "top_logprobs": [{other.token: other.logprob for other in (*each.top, each)} for each in logprobs],
            "text_offset": offsets,
        }
        return columns if logprobs else None


async def _complete(admitted: AdmittedRequest, body: Json) -> Response:
    request = CompletionRequest.read(body)
    served = await answering_model(admitted, request.model)
    if len(request.prompt) != 1:
        raise InputError(f"`prompt` holds {len(request.prompt)} prompts. Send one in each request; they run together.")
    options = request.over_defaults(served, request.limit, **request.shape(), logprobs=request.logprobs)
    question = Question(served, RawPrompt(request.prompt[0]), options, request.notes(), request.stream)
    return await answer(
        admitted, question, TextCompletionFormat(served.name, "cmpl", request.stream_options.include_usage)
    )


ROUTE = ModelRoute(TextCompletionFormat.path, _complete, CompletionRequest)
