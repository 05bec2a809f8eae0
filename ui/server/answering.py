"""From a question in either protocol to its answer, whole or streamed."""

import json
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from starlette.responses import Response, StreamingResponse

from vlm_pipeline.answers import Answer, Chunk
from vlm_pipeline.errors import InputError
from vlm_pipeline.messages import Prompt, RawPrompt
from vlm_pipeline.options.generation import GenerationOptions
from vlm_pipeline.ui.server.failures import Json, RequestError, in_request_terms, json_response
from vlm_pipeline.ui.server.fitting import RequestImages, RequestMessage
from vlm_pipeline.ui.server.pictures import Picture, load_files
from vlm_pipeline.ui.server.service import AdmittedRequest


@dataclass(frozen=True)
class Question:
    prompt: Sequence[RequestMessage] | RawPrompt
    options: GenerationOptions
    notes: Sequence[str]
    stream: bool


class ResponseFormat(Protocol):
    """How a protocol writes one answer."""

    path: str
    media_type: str
    frame: str  # of one JSON object in a stream
    trailer: str

    def whole(self, answer: Answer) -> Json: ...

    def piece(self, text: str) -> Json: ...

    def ending(self, answer: Answer) -> Iterable[Json]: ...


async def answer(admitted: AdmittedRequest, question: Question, response_format: ResponseFormat) -> Response:
    turns = [] if isinstance(question.prompt, RawPrompt) else question.prompt
    parts = [part for turn in turns for part in turn.parts]
    if not parts and not isinstance(question.prompt, RawPrompt):
        raise InputError("There is nothing to answer. Send a message with some text or an image.")
    files = await load_files([part for part in parts if isinstance(part, Picture)], admitted)
    chunks = admitted.service.run(lambda: _generate(admitted, question, files, response_format.path))
    # The status line waits for the first chunk, so that whatever is wrong with the request can still set it.
    first = await anext(chunks)
    if question.stream:
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        return StreamingResponse(
            _frames(admitted, first, chunks, response_format), headers=headers, media_type=response_format.media_type
        )
    last = first
    while last.answer is None:
        last = await anext(chunks)
    return json_response(response_format.whole(last.answer))


def protocol_reason(answer: Answer) -> str:
    """Both protocols know only these two."""
    return "stop" if answer.finish_reason == "stop" else "length"


async def _frames(
    admitted: AdmittedRequest, chunk: Chunk, rest: AsyncIterator[Chunk], response_format: ResponseFormat
) -> AsyncIterator[str]:
    def framed(value: Json) -> str:
        return response_format.frame.format(json.dumps(value))

    try:
        while True:
            if chunk.text:
                yield framed(response_format.piece(chunk.text))
            if chunk.answer:
                break
            chunk = await anext(rest)
        yield "".join(map(framed, response_format.ending(chunk.answer))) + response_format.trailer
    except Exception as error:
        admitted.failure = RequestError.of(error)
        yield framed(admitted.failure.body(response_format.path))


def _generate(
    admitted: AdmittedRequest, question: Question, files: Mapping[Picture, bytes], path: str
) -> Iterator[Chunk]:
    service, options, images = admitted.service, question.options, RequestImages(files, admitted)
    prompt: Prompt = question.prompt if isinstance(question.prompt, RawPrompt) else images.fit(question.prompt, options)
    stream = service.pipeline.respond(prompt, options)
    admitted.over.add_done_callback(lambda _: stream.close())
    for chunk in stream:
        notes = [*question.notes, *images.notes]
        yield _conclude(admitted, chunk.text, chunk.answer, notes, path) if chunk.answer else chunk


def _conclude(admitted: AdmittedRequest, text: str, answer: Answer, notes: list[str], path: str) -> Chunk:
    context = admitted.service.context_length
    if answer.finish_reason == "repetition":
        notes.append("The answer was ended because it kept repeating itself.")
    if answer.finish_reason == "length" and answer.prompt_tokens + answer.completion_tokens >= context:
        notes.append(f"The answer was cut short because the context of {context} tokens is full.")
    answer = replace(
        answer, notes=tuple(dict.fromkeys(in_request_terms(note, path) for note in (*notes, *answer.notes)))
    )
    admitted.service.metrics.record(answer)
    admitted.summary = " ".join([f"{answer.prompt_tokens} tokens in, {answer.completion_tokens} out.", *answer.notes])
    return Chunk(text, answer)
