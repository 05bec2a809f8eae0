"""A conversation, which can retry a turn, and change model or detail midway."""

from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError
from dataclasses import asdict
from pathlib import Path
from typing import Any

from vlm_pipeline.errors import ContextOverflowError, InputError
from vlm_pipeline.images.readers.video import is_video
from vlm_pipeline.images.reading import choose_pages, count_pages, has_pages
from vlm_pipeline.messages import Message, PromptImage
from vlm_pipeline.options.generation import GenerationOptions
from vlm_pipeline.options.image import DEFAULT_QUESTION, AttachmentOptions, ImageOptions
from vlm_pipeline.pipeline import Pipeline
from vlm_pipeline.pool import Models
from vlm_pipeline.prompts import Part, Turn, chat_prompt, user_message
from vlm_pipeline.tasks.ask import stream_answer
from vlm_pipeline.ui.web import pictures
from vlm_pipeline.ui.web.jobs import BackgroundJob
from vlm_pipeline.ui.web.settings import Typed, keywords_of
from vlm_pipeline.ui.web.visitors import Visitor, Work
from vlm_pipeline.ui.web.wording import CUT_SHORT, explain, for_page

MAX_QUESTION_FILES = 16
MAX_TURNS = 200
MAX_EARLIER_ANSWERS = 10
_INTERRUPTED = "The server stopped during this answer. Press “Retry”."

# It has its `question`, `files` with their `covers`, `pages` and `frames`, and `answers`, of which the last counts.
# `writing` is the answer on its way, and `problem` says why the last try gave none.
ChatTurn = dict[str, Any]


def read_file(pipeline: Pipeline, path: Path, options: ImageOptions, choice: AttachmentOptions) -> tuple[Part, ...]:
    """Return an image, a document or a video as the parts of a message. Of `choice`, only what fits it applies."""
    if is_video(path):
        sources, attached = [], AttachmentOptions(video=path, frames=choice.frames)
    else:
        sources, attached = [path], AttachmentOptions(pages=choice.pages if choice.pages and has_pages(path) else None)
    try:
        return user_message(pipeline, "", sources, attached, options).parts[:-1]
    except ContextOverflowError as error:
        raise InputError(f"{path.name} is too long. {error.template}") from error


class ChatWork(Work):
    """A turn without an answer stays on the page, and is left out of later prompts with its files."""

    name = "chat"

    def __init__(self, visitor: Visitor) -> None:
        super().__init__(visitor)
        self._read: dict[str, tuple[object, tuple[Part, ...]]] = {}  # Each file's parts, and what they were read with.
        for turn in self.turns:
            if turn.pop("writing", None) is not None:
                turn["problem"] = _INTERRUPTED

    @property
    def turns(self) -> list[ChatTurn]:
        turns: list[ChatTurn] = self.data.setdefault("turns", [])
        return turns

    def ask(self, question: str, files: Sequence[str | Path], typed: Typed) -> None:
        """During an answer, the question waits its turn. If this raises, nothing was asked."""
        if not (question.strip() or files):
            return
        if len(files) > MAX_QUESTION_FILES:
            raise InputError(f"A question takes up to {MAX_QUESTION_FILES} files. Remove some.")
        if len(self.turns) >= MAX_TURNS:
            raise InputError(f"A conversation takes up to {MAX_TURNS} questions. Press “Clear”.")
        turn = {
            "question": question if question.strip() else DEFAULT_QUESTION,
            "files": [self.visitor.stored_name(file) for file in files],
            "covers": [self.visitor.stored_name(pictures.thumbnail(Path(file), {})) for file in files],
            "answers": [],
        }
        with self.visitor.lock:
            self._start(turn, list(self.turns), typed)
            self.turns.append(turn)
            self.data["draft"] = {}

    def retry(self, typed: Typed) -> None:
        with self.visitor.lock:
            if self.turns and not self.is_busy:
                self._start(self.turns[-1], self.turns[:-1], typed)

    def take_back(self) -> None:
        """Make the last question the draft again, with its files."""
        if self.turns and not self.is_busy:
            turn = self.turns.pop()
            self.data["draft"] = {"text": turn["question"], "files": turn["files"]}

    def clear(self) -> None:
        """The conversation can be brought back until the next one is cleared."""
        self.stop()
        if self.turns:
            for file in (file for turn in self.data.get("cleared", ()) for file in turn["files"]):
                self.visitor.discard(file)
            self.data |= {"cleared": self.turns, "turns": []}
            self._read = {}

    def restore(self) -> None:
        if not self.turns:
            self.data |= {"turns": self.data.get("cleared", []), "cleared": []}

    def _start(self, turn: ChatTurn, earlier: list[ChatTurn], typed: Typed) -> None:
        keywords = keywords_of(typed)
        model = self.visitor.host.options(keywords.get("model", self.visitor.host.default))
        # A bad setting is refused here, while the question is still in its box.
        choice, *_ = AttachmentOptions.of(keywords), ImageOptions.of(keywords), GenerationOptions.of(keywords)
        turn |= {"writing": {"text": "", "thinking": ""}, "problem": "", "pages": choice.pages, "frames": choice.frames}

        def work(job: BackgroundJob) -> None:
            try:
                with job.lease(self.visitor.host.pool, model, self.visitor.folder.name) as models:
                    self._answer(turn, earlier, models, keywords)
            except CancelledError:
                turn["problem"] = _INTERRUPTED if job.is_interrupted else CUT_SHORT["cancelled"]
            except Exception as error:
                turn["problem"] = explain(error)
            finally:
                turn.pop("writing", None)
                self.visitor.save()

        self.job = BackgroundJob(work, self.job)

    def _answer(self, turn: ChatTurn, earlier: list[ChatTurn], models: Models, keywords: dict[str, Any]) -> None:
        options, generation = ImageOptions.of(keywords), GenerationOptions.of(keywords)

        def message(each: ChatTurn) -> Message:
            parts = (part for file in each["files"] for part in self._parts(models, each, file, options))
            return Message("user", (*parts, each["question"]))

        answered = [each for each in earlier if each["answers"]]
        history = [Turn(message(each), each["answers"][-1]["text"]) for each in answered]
        prompt = chat_prompt(keywords.get("system"), history, message(turn))
        latest = next((each for each in reversed([*answered, turn]) if each["files"]), turn)
        try:
            stream = stream_answer(models, prompt, generation)
        except ContextOverflowError as error:
            raise InputError(f"{error.template} “Clear” starts afresh.") from error
        with stream:
            for chunk in stream:
                turn["writing"]["text"] += chunk.text
                turn["writing"]["thinking"] += chunk.thinking
        answer = stream.answer
        if answer is None or (answer.finish_reason == "cancelled" and not answer.text):
            raise CancelledError
        names = ("text", "thinking", "confidence", "prompt_tokens", "completion_tokens")
        record = {name: getattr(answer, name) for name in names} | {
            "notes": [*filter(None, [CUT_SHORT.get(answer.finish_reason)]), *map(for_page, answer.notes)],
            "timings": asdict(answer.timings),
            "seen": [view for file in latest["files"] for view in self._views(file, latest["pages"])],
        }
        turn["answers"] = [*turn["answers"][-MAX_EARLIER_ANSWERS:], record]

    def _parts(self, models: Models, turn: ChatTurn, file: str, options: ImageOptions) -> tuple[Part, ...]:
        """An earlier file keeps its pages and frames, and follows the present model and image settings."""
        choice = AttachmentOptions(pages=turn["pages"], frames=turn["frames"])
        read_with = models.options, options, choice
        if file not in self._read or self._read[file][0] != read_with:
            self._read[file] = read_with, read_file(models.pipeline, self.visitor.folder / file, options, choice)
        return self._read[file][1]

    def _views(self, file: str, pages: str | None) -> Iterator[tuple[str, str, str]]:
        """Yield a picture of each of a file's images as the encoder got it, with its name and its tiling."""
        path = self.visitor.folder / file
        parts = self._read[file][1] if file in self._read else ()
        images = [part for part in parts if isinstance(part, PromptImage)]
        places = [", " + part.strip(" \n:").lower() for part in parts if isinstance(part, str) and part.strip()]
        if not places and has_pages(path):
            places = [f", page {number}" for number in choose_pages(pages, count_pages(path), path.name)]
        for image, place in zip(images, places or [""], strict=False):
            target = path.with_name(f"{image.key.hex()[:32]}.jpg")
            if not target.exists():
                pictures.save(pictures.mosaic(image.views), target, 2 * pictures.SMALL)
            yield self.visitor.stored_name(target), path.name + place, str(image.views)
