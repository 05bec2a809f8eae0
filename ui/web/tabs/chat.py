"""A conversation, which can retry a turn, and change model or detail midway."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import ClassVar

from vlm_pipeline.answers import Answer
from vlm_pipeline.errors import ContextOverflowError, InputError
from vlm_pipeline.images.readers.video import is_video
from vlm_pipeline.images.reading import choose_pages, count_pages
from vlm_pipeline.messages import Message, PromptImage
from vlm_pipeline.options.image import DEFAULT_QUESTION, AttachmentOptions
from vlm_pipeline.pipeline import Pipeline
from vlm_pipeline.pool import Models
from vlm_pipeline.prompts import Part, Turn, chat_prompt, user_message
from vlm_pipeline.tasks.ask import stream_answer
from vlm_pipeline.ui.web.jobs import BackgroundJob
from vlm_pipeline.ui.web.settings import PageSettings
from vlm_pipeline.ui.web.tabs.base import Tab
from vlm_pipeline.ui.web.uploads import Upload, cover, pages_of

MAX_QUESTION_FILES = 16
MAX_TURNS = 200
MAX_EARLIER_ANSWERS = 10

EXAMPLES = {
    "chelsea.png": "What animal is this?",
    "rocket.jpg": "What is happening here?",
    "coffee.png": "Describe this in one sentence.",
    "astronaut.png": "What is she wearing?",
    "receipt.png": "What is the total?",
    "chart.png": "Which fruit sold best?",
}


def read_file(pipeline: Pipeline, path: Path, settings: PageSettings) -> tuple[Part, ...]:
    """An image, a document or a video as the parts of a message."""
    if is_video(path):
        sources, attached = [], AttachmentOptions(video=path, frames=settings.frames)
    else:
        sources, attached = [path], AttachmentOptions(pages=pages_of(path, settings.pages))
    return user_message(pipeline, "", sources, attached, settings.image_options).parts[:-1]


@dataclass(frozen=True)
class ImagePreview:
    """An image as the model gets it."""

    label: str  # its file, and its page or time
    summary: str
    columns: int
    tiles: list[str]  # addresses of pictures
    wholes: list[str]


@dataclass(eq=False)
class Attachment:
    upload: Upload
    parts: tuple[Part, ...] = ()
    previews: list[ImagePreview] = field(default_factory=list)
    read_with: object = None

    @property
    def tokens(self) -> int:
        return sum(part.views.tokens for part in self.parts if isinstance(part, PromptImage))

    def read(self, pipeline: Pipeline, settings: PageSettings) -> None:
        path, read_with = self.upload.path, (settings.model, settings.image_options, settings.pages, settings.frames)
        if self.read_with == read_with:
            return
        try:
            self.parts = read_file(pipeline, path, settings)
        except ContextOverflowError as error:
            raise InputError(f"{self.upload.name} is too long. {error.template}") from error
        places = [part.strip(" \n:").lower() for part in self.parts if isinstance(part, str) and part.strip()]
        if not places and (count := count_pages(path)) > 1:
            places = [f"page {number}" for number in choose_pages(settings.pages, count, self.upload.name)]
        labels = [f"{self.upload.name}, {place}" for place in places] or [self.upload.name]
        self.previews = list(map(self._preview, labels, (part for part in self.parts if isinstance(part, PromptImage))))
        self.read_with = read_with

    def _preview(self, label: str, image: PromptImage) -> ImagePreview:
        rows, columns = image.views.tiles
        pictures = [self.upload.show(view) for view in image.views.pixels]
        return ImagePreview(label, str(image.views), columns, pictures[: rows * columns], pictures[rows * columns :])


@dataclass(eq=False)
class ChatTurn:
    question: str
    attachments: list[Attachment]
    settings: PageSettings | None = None
    job: BackgroundJob | None = None
    reply: str = ""
    thinking: str = ""
    answer: Answer | None = None
    earlier: list[str] = field(default_factory=list)  # the answers that Retry replaced

    @property
    def is_open(self) -> bool:
        return self.job is None or self.job.is_running

    @property
    def message(self) -> Message:
        return Message("user", (*(part for each in self.attachments for part in each.parts), self.question))


class ChatTab(Tab):
    """A turn without a reply stays on the page, and is left out of later prompts with its files."""

    name, title = "chat", "Chat"
    panes = ("transcript", "tray", "actions", "insight")
    values: ClassVar = {"draft": ""}
    examples = EXAMPLES

    turns: tuple[ChatTurn, ...] = ()
    cleared: tuple[ChatTurn, ...] = ()
    tray: tuple[Upload, ...] = ()  # for the next question

    @property
    def is_busy(self) -> bool:
        return any(turn.is_open for turn in self.turns)

    @property
    def is_empty(self) -> bool:
        return not (self.turns or self.tray)

    def add(self, upload: Upload) -> None:
        if len(self.tray) >= MAX_QUESTION_FILES:
            raise InputError(f"A question takes up to {MAX_QUESTION_FILES} files, so {upload.name} was left out.")
        upload.cover = upload.show(cover(upload.path))
        self.tray += (upload,)

    def on_ask(self, text: str) -> None:
        """During an answer, the question waits its turn."""
        if text.strip() or self.tray:
            turn = ChatTurn(text if text.strip() else DEFAULT_QUESTION, list(map(Attachment, self.tray)))
            before = self.turns[-1].job if self.turns else None
            self.turns, self.tray = (*self.turns[-MAX_TURNS:], turn), ()
            self._start(turn, before)

    def on_retry(self) -> None:
        if self.turns and not self.is_busy:
            last = self.turns[-1]
            earlier = [*last.earlier, *filter(None, [last.reply])][-MAX_EARLIER_ANSWERS:]
            turn = ChatTurn(last.question, last.attachments, earlier=earlier)
            self.turns = (*self.turns[:-1], turn)
            self._start(turn, None)

    def on_take_back(self) -> None:
        """The files of an unanswered question return to the box. The browser does the same with its text."""
        if self.turns and not (self.is_busy or self.turns[-1].reply):
            self.tray += tuple(each.upload for each in self.turns[-1].attachments)
            self.turns = self.turns[:-1]

    def on_stop(self) -> None:
        for turn in reversed(self.turns):
            if turn.job:
                turn.job.stop()

    def on_clear(self) -> None:
        if self.turns:
            self.on_stop()
            self.turns, self.cleared = (), self.turns

    def on_restore(self) -> None:
        if not self.turns:
            self.turns, self.cleared = self.cleared, ()

    def on_remove(self, upload_id: str) -> None:
        self.tray = tuple(each for each in self.tray if each.id != upload_id)
        for turn in self.turns:
            turn.attachments = [each for each in turn.attachments if each.upload.id != upload_id]

    def _start(self, turn: ChatTurn, after: BackgroundJob | None) -> None:
        typed, earlier = dict(self.typed), self.turns[:-1]

        def answer(job: BackgroundJob) -> None:
            try:
                if len(earlier) >= MAX_TURNS:
                    raise InputError(f"A conversation takes up to {MAX_TURNS} questions. Press “Clear”.")
                turn.settings = settings = self._form.read(typed)
                with self.models(settings.model, job) as models:
                    _answer(models, [each for each in earlier if each.reply], turn, settings)
            finally:
                if not turn.reply and turn.earlier:
                    turn.reply, turn.answer = turn.earlier.pop(), None

        turn.job = BackgroundJob(answer, after)


def _answer(models: Models, earlier: list[ChatTurn], turn: ChatTurn, settings: PageSettings) -> None:
    for each in (*earlier, turn):
        # Earlier files keep their pages and frames, and follow the present model and image settings.
        own = replace(each.settings or settings, model=settings.model, image_options=settings.image_options)
        for attachment in each.attachments:
            attachment.read(models.pipeline, own)
    prompt = chat_prompt(settings.system, [Turn(each.message, each.reply) for each in earlier], turn.message)
    try:
        stream = stream_answer(models, prompt, settings.generation)
    except ContextOverflowError as error:
        files = [attachment for each in (*earlier, turn) for attachment in each.attachments]
        largest = max(files, key=lambda each: each.tokens, default=None)
        blame = (
            f" The largest file is {largest.upload.name}, at {largest.tokens} tokens; × removes it." if largest else ""
        )
        raise InputError(f"{error.template}{blame} “Clear” starts afresh.") from error
    with stream:
        for chunk in stream:
            turn.reply += chunk.text
            turn.thinking += chunk.thinking
    turn.answer = stream.answer
