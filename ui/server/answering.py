"""From a question in either protocol to its answer, whole or streamed."""

import asyncio
import json
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from starlette.responses import Response, StreamingResponse

from vlm_pipeline.answers import Answer, Chunk, TokenLogprob
from vlm_pipeline.errors import InputError
from vlm_pipeline.messages import Prompt, RawPrompt
from vlm_pipeline.options.generation import GenerationOptions
from vlm_pipeline.pool import Models
from vlm_pipeline.tasks.ask import stream_answer
from vlm_pipeline.tasks.base import grounding
from vlm_pipeline.ui.server.failures import Json, RequestError, in_request_terms, json_response
from vlm_pipeline.ui.server.fitting import RequestImages, RequestMessage
from vlm_pipeline.ui.server.models import ServedModel
from vlm_pipeline.ui.server.pictures import Picture, load_files
from vlm_pipeline.ui.server.service import AdmittedRequest
from vlm_pipeline.ui.server.tools import Tools
from vlm_pipeline.ui.server.videos import with_frames


@dataclass(frozen=True)
class Question:
    model: ServedModel
    prompt: Sequence[RequestMessage] | RawPrompt
    options: GenerationOptions
    notes: Sequence[str]
    stream: bool
    tools: Tools = Tools()


class ResponseFormat(ABC):
    """How a protocol writes one answer: whole, or as server-sent events unless it says otherwise."""

    path: str
    media_type = "text/event-stream"
    trailer = "data: [DONE]\n\n"

    def frame(self, value: Json) -> str:
        return f"data: {json.dumps(value)}\n\n"

    @abstractmethod
    def whole(self, answer: Answer) -> Json: ...

    @abstractmethod
    def pieces(self, chunk: Chunk) -> Iterable[Json]: ...

    @abstractmethod
    def ending(self, answer: Answer) -> Iterable[Json]: ...

    def failure(self, error: RequestError) -> Json:
        return error.body(self.path)


async def answering_model(admitted: AdmittedRequest, name: str | None) -> ServedModel:
    """Return the model that is to answer a request."""
    return await asyncio.to_thread(admitted.service.menu.for_answers, name)


async def answer(admitted: AdmittedRequest, question: Question, response_format: ResponseFormat) -> Response:
    files: dict[Picture, bytes] = {}
    if not isinstance(turns := question.prompt, RawPrompt):
        if not (parts := [part for turn in turns for part in turn.parts]):
            raise InputError("There is nothing to answer. Send a message with some text or an image.")
        files = await load_files([part for part in parts if isinstance(part, Picture)], admitted)
        framed, notes = await with_frames(turns, files, admitted)
        question = replace(question, prompt=question.tools.shown_in(framed), notes=[*question.notes, *notes])
    chunks = admitted.run(
        question.model.options, lambda models: _generate(admitted, models, question, files, response_format.path)
    )
    # The status line waits for the first chunk, so that whatever is wrong with the request can still set it.
    first = await anext(chunks)
    if question.stream:
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        admitted.error_frame = lambda error: response_format.frame(response_format.failure(error))
        return StreamingResponse(
            _frames(first, chunks, response_format), headers=headers, media_type=response_format.media_type
        )
    last = first
    while last.answer is None:
        last = await anext(chunks)
    return json_response(response_format.whole(last.answer))


def protocol_reason(answer: Answer) -> str:
    """The protocols know only these two."""
    return "stop" if answer.finish_reason == "stop" else "length"


def assessment(answer: Answer) -> Json:
    """vlm's own fields, which every protocol's reply gains."""
    names = ("confidence", "confidences", "probabilities", "scales")
    values = {name: getattr(answer, name) for name in names}
    found = {name: value for name, value in values.items() if value not in (None, {}, ())}
    has_fields = answer.confidences or answer.doubts or answer.sources
    return {"notes": answer.notes} | found | (grounding(answer) if has_fields else {})


def logprob_entries(logprobs: Iterable[TokenLogprob]) -> list[Json]:
    def entry(each: TokenLogprob) -> Json:
        return {"token": each.token, "logprob": max(each.logprob, -9999.0), "bytes": each.utf8}  # JSON has no infinity

    return [entry(each) | {"top_logprobs": list(map(entry, each.top))} for each in logprobs]


async def _frames(chunk: Chunk, rest: AsyncIterator[Chunk], response_format: ResponseFormat) -> AsyncIterator[str]:
    while True:
        if chunk.text or chunk.thinking or chunk.logprobs:
            yield "".join(map(response_format.frame, response_format.pieces(chunk)))
        if chunk.answer:
            break
        chunk = await anext(rest)
    yield "".join(map(response_format.frame, response_format.ending(chunk.answer))) + response_format.trailer


def _generate(
    admitted: AdmittedRequest, models: Models, question: Question, files: Mapping[Picture, bytes], path: str
) -> Iterator[Chunk]:
    served = question.model
    images = RequestImages(files, admitted, served, models)
    options = question.tools.constrain(question.options)
    prompt: Prompt = question.prompt if isinstance(question.prompt, RawPrompt) else images.fit(question.prompt, options)
    stream = stream_answer(models, prompt, options)
    admitted.over.add_done_callback(lambda _: stream.close())
    # A client that began the answer itself gets only the rest.
    is_continued = options.answer_start != served.generation.answer_start
    for chunk in question.tools.parse(_without_start(stream, options.answer_start if is_continued else "")):
        notes = [*question.notes, *images.notes]
        yield replace(chunk, answer=_conclude(admitted, served, chunk.answer, notes, path)) if chunk.answer else chunk


def _without_start(chunks: Iterable[Chunk], start: str) -> Iterator[Chunk]:
    left = start.lstrip()
    for chunk in chunks:
        answer = chunk.answer and replace(chunk.answer, text=chunk.answer.text.removeprefix(start.lstrip()))
        yield replace(chunk, text=chunk.text[len(left) :], answer=answer)
        left = left[len(chunk.text) :]


def _conclude(admitted: AdmittedRequest, served: ServedModel, answer: Answer, notes: list[str], path: str) -> Answer:
    context = served.card.context_length
    if answer.finish_reason == "repetition":
        notes.append("The answer was ended because it kept repeating itself.")
    if answer.finish_reason == "length" and answer.prompt_tokens + answer.completion_tokens >= context:
        notes.append(f"The answer was cut short because the context of {context} tokens is full.")
    answer = replace(
        answer, notes=tuple(dict.fromkeys(in_request_terms(note, path) for note in (*notes, *answer.notes)))
    )
    admitted.service.metrics.record(answer)
    admitted.summary = " ".join([f"{answer.prompt_tokens} tokens in, {answer.completion_tokens} out.", *answer.notes])
    return answer
