"""Reading a conversation's images at the most detail that leaves room for an answer."""

from bisect import bisect_right
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from time import perf_counter

from vlm_pipeline.embedder import Embedder
from vlm_pipeline.errors import InputError
from vlm_pipeline.images.reading import count_pages, read_page
from vlm_pipeline.messages import Message, PromptImage, Role, ToolCall
from vlm_pipeline.options.generation import GenerationOptions
from vlm_pipeline.pool import Models
from vlm_pipeline.ui.server.failures import Json
from vlm_pipeline.ui.server.models import ServedModel
from vlm_pipeline.ui.server.pictures import Picture, check_image_count, numbered
from vlm_pipeline.ui.server.service import AdmittedRequest

ANSWER_ROOM = 512  # tokens that detail gives way to; never more than the token limit or a quarter of the context
MIN_IMAGE_TOKENS = 32  # below this a model sees too little for an answer to be worth having

Pages = dict[Picture, list[PromptImage]]


@dataclass(frozen=True)
class RequestMessage:
    role: Role
    parts: tuple[str | Picture, ...]
    calls: tuple[ToolCall, ...] = ()
    tools: tuple[Json, ...] = ()


class RequestImages:
    """A request's images. Use it on a worker thread."""

    def __init__(
        self, files: Mapping[Picture, bytes], admitted: AdmittedRequest, served: ServedModel, models: Models
    ) -> None:
        self.notes: list[str] = []
        self._files, self._admitted, self._service = files, admitted, admitted.service
        self._page_counts = {}
        for number, (picture, file) in enumerate(files.items(), 1):
            admitted.raise_if_over()
            with numbered(number):
                self._page_counts[picture] = self._service.reader.submit(count_pages, file).result()
        check_image_count(sum(self._page_counts.values()))
        self._served, self._models = served, models
        self._model = served.load(models)  # on this thread, since a wait for it must not hold up the reader's

    def fit(self, turns: Sequence[RequestMessage], options: GenerationOptions) -> list[Message]:
        """If even the least detail is too much, the decoder will refuse these messages with the numbers."""
        decoder = self._models.pipeline.decoder
        pages = self._read_all(cap=None)
        asked = _sizes(pages)
        context = self._served.card.context_length
        budget = context - min(ANSWER_ROOM, options.max_new_tokens, context // 4)
        while pages and (excess := decoder.count_tokens(_messages(turns, pages), options) - budget) > 0:
            smaller = self._read_all(_fair_cap(_sizes(pages), excess))
            if sum(_sizes(smaller)) >= sum(_sizes(pages)):
                break
            pages = smaller
        if lowered := sum(now < before for now, before in zip(_sizes(pages), asked, strict=True)):
            self.notes.append(
                f"Detail was lowered for {lowered} of {len(asked)} images, from {sum(asked)} tokens "
                f"to {sum(_sizes(pages))}, to fit the context of {context}."
            )
        return _messages(turns, pages)

    def pages(self, picture: Picture, cap: int | None = None) -> Iterator[PromptImage]:
        """One page for each turn on the reader's thread, so that a long document holds nobody up."""
        with numbered(list(self._files).index(picture) + 1):
            for index in range(self._page_counts[picture]):
                yield self._service.reader.submit(self._read, picture, index, cap).result()

    def _read(self, picture: Picture, index: int, cap: int | None) -> PromptImage:
        self._admitted.raise_if_over()
        started = perf_counter()
        page = read_page(self._files[picture], index + 1)
        default = self._served.image_options
        limit = min(filter(None, (cap, default.max_image_tokens)), default=None)
        options = replace(default, detail=picture.detail or default.detail, max_image_tokens=limit)
        model = self._model
        if isinstance(model, Embedder):
            return model.prepare(page, options)
        try:
            return model.prepare(page, options, started)
        except InputError:  # the encoder cannot go that low, or cannot tile
            image = model.prepare(page, replace(default, detail="low"), started)
        if cap is None:
            self.notes.append("High detail was not applied: this encoder sees one view of an image.")
        return image

    def _read_all(self, cap: int | None) -> Pages:
        pages: Pages = {picture: [] for picture in self._files}
        tokens = 0
        held: deque[tuple[list[PromptImage], int]] = deque()
        for picture, images in pages.items():
            for image in self.pages(picture, cap):
                held.append((images, len(images)))
                images.append(image)
                tokens += image.views.tokens
                # Past the context, images can only be counted. The last are kept: a decoder may skip earlier turns.
                while tokens >= self._served.card.context_length:
                    owner, at = held.popleft()
                    owner[at] = replace(owner[at], views=replace(owner[at].views, pixels=()))
                    tokens -= owner[at].views.tokens
        return pages


def _sizes(pages: Pages) -> list[int]:
    return [image.views.tokens for images in pages.values() for image in images]


def _fair_cap(sizes: list[int], excess: int) -> int:
    """The most tokens per image that sheds `excess`, so that the largest images give way first."""
    caps = range(max(sizes))
    fitting = bisect_right(caps, sum(sizes) - excess, key=lambda cap: sum(min(size, cap) for size in sizes))
    return max(fitting - 1, MIN_IMAGE_TOKENS)


def _messages(turns: Sequence[RequestMessage], pages: Pages) -> list[Message]:
    def expand(part: str | Picture) -> Sequence[str | PromptImage]:
        return [part] if isinstance(part, str) else pages[part]

    return [
        Message(turn.role, tuple(each for part in turn.parts for each in expand(part)), turn.calls, turn.tools)
        for turn in turns
    ]
