"""The page's conversation, which can retry a turn, and change model or detail midway."""

from collections.abc import Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass, field, replace
from pathlib import Path

from vlm_pipeline.answers import Answer
from vlm_pipeline.conversation import Part, Turn, chat_prompt, user_message
from vlm_pipeline.errors import InputError
from vlm_pipeline.messages import Message, PromptImage
from vlm_pipeline.options.image import DEFAULT_QUESTION, AttachmentOptions, ImageOptions
from vlm_pipeline.pipeline import Pipeline
from vlm_pipeline.ui.web.files import Folder, cover, is_video, pages_of
from vlm_pipeline.ui.web.jobs import BackgroundJob, Stoppable
from vlm_pipeline.ui.web.models import ModelHost
from vlm_pipeline.ui.web.settings import PageSettings

MAX_QUESTION_FILES = 16


def read_file(pipeline: Pipeline, path: Path, settings: PageSettings) -> tuple[Part, ...]:
    """An image, a document or a video as the parts of a message."""
    if is_video(path):
        sources, attached = [], AttachmentOptions(video=path, frames=settings.frames)
    else:
        sources, attached = [path], AttachmentOptions(pages=pages_of(path, settings.pages))
    return user_message(pipeline, "", sources, attached, settings.image_options).parts[:-1]


def wording(text: str, has_files: bool) -> str:
    if not text.strip() and not has_files:
        raise InputError("The question is empty. Type one, or add an image.")
    return text if text.strip() else DEFAULT_QUESTION


@dataclass(frozen=True)
class ImagePreview:
    """An image as the model gets it."""

    summary: str
    columns: int
    tiles: list[str]  # addresses of pictures
    wholes: list[str]


@dataclass
class Attachment:
    path: Path
    cover: str = ""
    parts: tuple[Part, ...] = ()
    previews: list[ImagePreview] = field(default_factory=list)
    read_with: tuple[str, ImageOptions, str | None, int] | None = None


@dataclass
class ChatTurn:
    question: str
    attachments: list[Attachment]
    settings: PageSettings
    reply: str = ""
    answer: Answer | None = None
    is_open: bool = True

    @property
    def message(self) -> Message:
        return Message("user", (*(part for each in self.attachments for part in each.parts), self.question))


class Chat:
    """Changed by one job at a time, and drawn meanwhile."""

    def __init__(self, host: ModelHost) -> None:
        self.turns: list[ChatTurn] = []
        self._host = host
        self._folder = Folder()

    def ask(self, job: BackgroundJob, text: str, files: Sequence[Path], settings: PageSettings) -> None:
        if len(files) > MAX_QUESTION_FILES:
            raise InputError(f"A question takes up to {MAX_QUESTION_FILES} files. Remove some, or use Caption many.")
        question = wording(text, bool(files))
        attachments = [Attachment(self._folder.keep(file)) for file in files]
        self._take(job, self.turns, ChatTurn(question, attachments, settings))

    def retry(self, job: BackgroundJob, settings: PageSettings) -> None:
        if not self.turns:
            raise InputError("There is no answer to retry. Ask a question first.")
        *earlier, last = self.turns
        self._take(job, earlier, ChatTurn(last.question, [replace(each) for each in last.attachments], settings))

    def clear(self) -> None:
        self.turns = []
        self._folder.empty()

    def _take(self, job: BackgroundJob, earlier: list[ChatTurn], turn: ChatTurn) -> None:
        """A turn that fails leaves the conversation as it was. One that is stopped stays on the page."""
        before, self.turns = self.turns, [*earlier, turn]
        try:
            for attachment in turn.attachments:
                attachment.cover = self._folder.show(cover(attachment.path, turn.settings.pages))
            with self._host.use(turn.settings.model, job.cancel) as pipeline:
                self._answer(Stoppable(pipeline, job), turn)
        except Exception as error:
            if not isinstance(error, CancelledError):
                self.turns = before
            raise
        finally:
            turn.is_open = False

    def _answer(self, pipeline: Pipeline, turn: ChatTurn) -> None:
        for each in (each for each in self.turns if each.reply or each is turn):
            # Earlier files keep their pages and frames, and follow the present model and image settings.
            settings = replace(each.settings, model=turn.settings.model, image_options=turn.settings.image_options)
            for attachment in each.attachments:
                try:
                    self._read(pipeline, attachment, settings)
                except InputError as error:
                    if each is turn:
                        raise
                    raise InputError(
                        f"{error.template} That is {attachment.path.name}, sent earlier: Clear drops it."
                    ) from error
        earlier = [Turn(each.message, each.reply or None) for each in self.turns[:-1]]
        with pipeline.respond(
            chat_prompt(turn.settings.system, earlier, turn.message), turn.settings.generation
        ) as stream:
            for chunk in stream:
                turn.reply += chunk.text
        turn.answer = stream.answer

    def _read(self, pipeline: Pipeline, attachment: Attachment, settings: PageSettings) -> None:
        read_with = (settings.model, settings.image_options, settings.pages, settings.frames)
        if attachment.read_with != read_with:
            attachment.parts = read_file(pipeline, attachment.path, settings)
            attachment.previews = [self._preview(part) for part in attachment.parts if isinstance(part, PromptImage)]
            attachment.read_with = read_with

    def _preview(self, image: PromptImage) -> ImagePreview:
        rows, columns = image.views.tiles
        pictures = [self._folder.show(view) for view in image.views.pixels]
        return ImagePreview(str(image.views), columns, pictures[: rows * columns], pictures[rows * columns :])
