"""OpenAI's completions: a raw prompt, continued."""

from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import BeforeValidator, StrictInt

from vlm_pipeline.answers import Answer, Chunk, TokenLogprob
from vlm_pipeline.errors import InputError
from vlm_pipeline.messages import RawPrompt
from vlm_pipeline.ui.server.answering import Question, ResponseFormat
from vlm_pipeline.ui.server.failures import Json
from vlm_pipeline.ui.server.lifecycle import ModelRoute
from vlm_pipeline.ui.server.models import ServedModel
from vlm_pipeline.ui.server.protocols.openai_chat import ChoicesFormat
from vlm_pipeline.ui.server.protocols.shaping import ShapingFields


def _several(given: Any) -> Any:
    is_one = not isinstance(given, list) or (given and isinstance(given[0], int))
    return [given] if is_one else given


RawPrompts = Annotated[list[str | tuple[StrictInt, ...]], BeforeValidator(_several)]  # texts, or lists of token ids


class CompletionRequest(ShapingFields):
    misplaced = ("messages", "images")

    prompt: RawPrompts
    logprobs: int | None = None

    def question(self, served: ServedModel) -> Question:
        if len(self.prompt) != 1:
            raise InputError(f"`prompt` holds {len(self.prompt)} prompts. Send one in each request; they run together.")
        options = self.over_defaults(served, self.limit, **self.shape(), logprobs=self.logprobs)
        return Question(served, RawPrompt(self.prompt[0]), options, self.notes(), self.stream)

    def reply_format(self, model: str) -> ResponseFormat:
        return TextCompletionFormat(model, "cmpl", self.stream_options.include_usage)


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


ROUTE = ModelRoute(TextCompletionFormat.path, CompletionRequest.respond, CompletionRequest)
