"""Chat, beside what the model sees."""

import json
import secrets
import shutil
from concurrent.futures import CancelledError
from dataclasses import asdict
from pathlib import Path
from typing import Any, ClassVar

import gradio as gr

from vlm_pipeline.errors import InputError
from vlm_pipeline.images.readers.video import is_video
from vlm_pipeline.images.reading import has_pages
from vlm_pipeline.messages import Message, PromptImage
from vlm_pipeline.options.fields import declared
from vlm_pipeline.options.generation import GenerationOptions
from vlm_pipeline.options.image import DEFAULT_QUESTION, AttachmentOptions, ImageOptions
from vlm_pipeline.pool import Models
from vlm_pipeline.prompts import Part, Turn, chat_prompt, user_message
from vlm_pipeline.samples import SAMPLES
from vlm_pipeline.tasks.ask import stream_answer
from vlm_pipeline.ui.web import pictures
from vlm_pipeline.ui.web.settings import CUT_SHORT, Typed, explain, keywords_of
from vlm_pipeline.ui.web.tabs.base import EVENT, QUIET, Tab, View, lines, panel, status
from vlm_pipeline.ui.web.visitors import Work

MAX_QUESTION_FILES = 16
MAX_TURNS = 200
EXAMPLES = {
    "chelsea.png": "What animal is this?",
    "rocket.jpg": "What is happening here?",
    "receipt.png": "What is the total?",
    "chart.png": "Which fruit sold best?",
}
_ANSWER = ("system", "max_new_tokens", "schema", "extraction", "date_order", "choices", "regex", "answer_start", "stop")
_INTERRUPTED = "The server stopped during this answer. Press “Retry”."

# It has its `text`, `files`, `pages` and `frames`. It may have an `answer`, and the `problem` of the latest try.
ChatTurn = dict[str, Any]


class ChatTab(Tab):
    """A work's `data` has its `turns` and `draft`. Its `memory` has each file's parts, and answers on their way."""

    title = "Chat"
    busy_seconds = 0.25
    sections: ClassVar = {
        "": ("model", "detail"),
        "Documents and video": ("pages", "frames"),
        "Prompt and answer format": (*_ANSWER, "enable_thinking"),
        "Image preparation": list(declared(ImageOptions)),
        "Sampling": [name for name in declared(GenerationOptions) if name not in ("logprobs", "draft")],
    }

    def build(self) -> None:
        examples: Any = [{"text": text, "icon": {"url": f"samples/{name}"}} for name, text in EXAMPLES.items()]
        self.sent = gr.Textbox(visible="hidden")
        with gr.Row():
            with gr.Column(scale=5, min_width=320):
                self.log = gr.Chatbot(
                    show_label=False,
                    height="calc(100dvh - 290px)",
                    min_height=380,
                    render_markdown=False,
                    latex_delimiters=[],
                    buttons=[],
                    elem_id="log",
                    placeholder="Attach a picture, a PDF or a video, and ask about it. Or try one of these.",
                    examples=examples,
                )
                self.status = panel()
                self.box = box = gr.MultimodalTextbox(
                    show_label=False,
                    label="Question",
                    placeholder="Ask about a picture…",
                    file_count="multiple",
                    submit_btn="Send",
                    max_plain_text_length=1 << 30,  # Otherwise long pasted text becomes a file.
                    elem_id="question",
                )
                with gr.Row(elem_classes="actions"):
                    webcam, self.stop_button = gr.Button("Webcam", size="md"), gr.Button("Stop", size="md")
                    self.retry_button = gr.Button("Retry", size="md")
                    self.clear_button = gr.Button("Clear", size="md", elem_classes="clears")
                self.camera = gr.Image(sources="webcam", type="filepath", image_mode=None, visible=False)
            with gr.Column(scale=2, min_width=280, elem_classes="snug"):
                self.seen = gr.Gallery(label="What the model sees", object_fit="contain", buttons=[], visible=False)
                self.costs = panel()
                self.build_settings()
        self.on([box.submit], self.submit, [box], [self.sent])
        self.sent.change(None, self.sent, js="(sent) => removeSent(JSON.parse(sent))", **EVENT)
        self.on([box.change], self.keep_draft, [box, self.changed], **QUIET)
        self.on([self.log.example_select], self.try_example)
        self.on([self.stop_button.click], Work.stop)
        self.on([self.retry_button.click], self.retry)
        self.on([self.clear_button.click, self.log.clear], Work.clear)
        webcam.click(lambda: gr.update(visible=True), None, self.camera, **EVENT)
        self.on([self.camera.input], self.attach_photo, [box, self.camera], [box, self.camera])

    def view(self, work: Work) -> View:
        turns, is_busy = list(work.data["turns"]), work.is_busy
        answer: dict[str, Any] = next((turn["answer"] for turn in reversed(turns) if "answer" in turn), {})
        seen = [(str(work.visitor.folder / file), label) for file, label in answer.get("seen", ())]
        return {
            self.log: [message for turn in turns for message in _messages(work, turn)],
            self.status: status(work),
            self.seen: gr.update(value=seen, visible=bool(seen), columns=min(len(seen), 2)),
            self.costs: lines("note", *answer.get("costs", ())),
            self.stop_button: gr.update(interactive=is_busy),
            self.retry_button: gr.update(interactive=bool(turns) and not is_busy),
            self.clear_button: gr.update(interactive=bool(turns)),
        }

    def restore(self, work: Work) -> View:
        files = [work.visitor.folder / file for file in work.data["draft"].get("files", ())]
        draft = {"text": work.data["draft"].get("text", ""), "files": [str(file) for file in files if file.exists()]}
        return super().restore(work) | {self.box: draft}

    def keep_draft(self, work: Work, box: dict[str, Any], is_restored: str) -> None:
        if is_restored:
            work.data["draft"] = {"text": box["text"], "files": list(map(work.visitor.stored_name, box["files"]))}

    def submit(self, work: Work, box: dict[str, Any], typed: Typed) -> View:
        """Gradio holds a question back while its file uploads, and then sends it even if the upload has failed."""
        if work.uploads:
            work.uploads.clear()
            raise InputError("A file did not arrive, so nothing was asked. Attach it again, or send without it.")
        if box["text"].strip() or box["files"]:
            self.ask(work, box["text"], list(map(Path, box["files"])), typed)
        work.data["draft"] = {}
        # The visitor may have typed on meanwhile, so the browser takes out only what was sent.
        return {self.sent: json.dumps({"text": box["text"], "files": len(box["files"]), "id": secrets.token_hex(4)})}

    def try_example(self, work: Work, typed: Typed, event: Any) -> None:
        name, question = list(EXAMPLES.items())[event.index]
        self.ask(work, question, [shutil.copyfile(SAMPLES / name, work.visitor.new_path(name))], typed)

    def attach_photo(self, work: Work, box: dict[str, Any], photo: str | None) -> View:
        attached = box | {"files": [*box["files"], photo]}
        return {self.box: attached, self.camera: gr.update(value=None, visible=False)} if photo else {}

    def ask(self, work: Work, text: str, files: list[Path], typed: Typed) -> None:
        """During an answer, the question waits its turn. If this raises, nothing was asked."""
        if len(files) > MAX_QUESTION_FILES:
            raise InputError(f"A question takes up to {MAX_QUESTION_FILES} files. Remove some.")
        if len(work.data["turns"]) >= MAX_TURNS:
            raise InputError(f"A conversation takes up to {MAX_TURNS} questions. Press “Clear”.")
        for file in files:
            pictures.save(pictures.picture_of(file, {}), pictures.thumbnail_path(file, {}))
        turn = {"text": text if text.strip() else DEFAULT_QUESTION, "files": list(map(work.visitor.stored_name, files))}
        self._start(work, [*work.data["turns"], turn], typed)

    def retry(self, work: Work, typed: Typed) -> None:
        if work.data["turns"] and not work.is_busy:
            self._start(work, work.data["turns"], typed)

    def _start(self, work: Work, turns: list[ChatTurn], typed: Typed) -> None:
        """Answer the last of these turns. A bad setting is refused here, while the question is still in its box."""
        keywords, turn = keywords_of(typed), turns[-1]
        choice, *_ = AttachmentOptions.of(keywords), ImageOptions.of(keywords), GenerationOptions.of(keywords)
        model = self.site.model(keywords.get("model"))

        def step(models: Models) -> None:
            try:
                turn.update(answer=_answer(work, models, turns, keywords), problem="")
            except CancelledError:
                turn["problem"] = _INTERRUPTED if work.is_interrupted else CUT_SHORT["cancelled"]
            except Exception as error:
                turn["problem"] = explain(error)
            work.memory.pop(id(turn), None)

        turn.update(pages=choice.pages, frames=choice.frames, problem=_INTERRUPTED)  # It shows after a crash.
        work.memory[id(turn)] = {"text": "", "thinking": ""}
        work.data["turns"] = turns
        work.start(self.site.pool, model, step)


def _answer(work: Work, models: Models, turns: list[ChatTurn], keywords: dict[str, Any]) -> dict[str, Any]:
    """An earlier turn that has no answer is left out, with its files."""
    *earlier, turn = [each for each in turns if "answer" in each or each is turns[-1]]
    options, writing = ImageOptions.of(keywords), work.memory[id(turn)]

    def parts(asked: ChatTurn, file: str) -> tuple[Part, ...]:
        """An earlier file keeps its pages and frames, and follows the present model and image settings."""
        path = work.visitor.folder / file
        if is_video(path):
            sources, attached = [], AttachmentOptions(video=path, frames=asked["frames"])
        else:
            sources, attached = [path], AttachmentOptions(pages=asked["pages"] if has_pages(path) else None)
        read_with = models.options, options, attached
        if file not in work.memory or work.memory[file][0] != read_with:
            work.memory[file] = read_with, user_message(models.pipeline, "", sources, attached, options).parts[:-1]
        return tuple(work.memory[file][1])

    def message(asked: ChatTurn) -> Message:
        return Message("user", (*(part for file in asked["files"] for part in parts(asked, file)), asked["text"]))

    history = [Turn(message(each), each["answer"]["text"]) for each in earlier]
    prompt = chat_prompt(keywords.get("system"), history, message(turn))
    with stream_answer(models, prompt, GenerationOptions.of(keywords)) as stream:
        work.on_stop(stream.close)
        for chunk in stream:
            writing["text"] += chunk.text
            writing["thinking"] += chunk.thinking
    answer = stream.answer
    # A Retry that is stopped leaves the earlier answer as it was.
    if answer is None or (answer.finish_reason == "cancelled" and ("answer" in turn or not answer.text)):
        raise CancelledError
    latest = next((each for each in [turn, *reversed(earlier)] if each["files"]), turn)
    seen = [view for file in latest["files"] for view in _views(work, file)]
    confidence = "" if answer.confidence is None else f"Confidence {answer.confidence:.2f}"
    tokens = f"{answer.prompt_tokens} tokens in, {answer.completion_tokens} out"
    seconds = ", ".join(f"{stage} {taken:.1f} s" for stage, taken in asdict(answer.timings).items())
    notes = [confidence, CUT_SHORT.get(answer.finish_reason), *map(explain, answer.notes)]
    costs = [*dict.fromkeys(answer.images[-len(seen) :]), tokens, seconds]
    return {"text": answer.text, "thinking": answer.thinking, "notes": notes, "seen": seen, "costs": costs}


def _views(work: Work, file: str) -> list[tuple[str, str]]:
    """Return a picture of each of a file's images as the encoder got it, with its label."""
    path, images = work.visitor.folder / file, [part for part in work.memory[file][1] if isinstance(part, PromptImage)]
    views = []
    for number, image in enumerate(images, 1):
        target = path.with_name(f"{image.key.hex()[:32]}.jpg")
        if not target.exists():
            pictures.save(pictures.mosaic(image.views), target, 2 * pictures.SMALL)
        views.append((work.visitor.stored_name(target), path.name + f", {number} of {len(images)}" * (len(images) > 1)))
    return views


def _messages(work: Work, turn: ChatTurn) -> list[dict[str, Any]]:
    """Every piece of text is escaped, so a model's or a visitor's markup stays text."""
    covers = ""
    for file in (work.visitor.folder / file for file in turn["files"]):
        address = pictures.url_of(pictures.thumbnail_path(file, {}))
        covers += f'<figure><img src="{address}" alt="">{lines("note", file.name)}</figure>'
    writing = work.memory.get(id(turn))
    answer = writing or turn.get("answer", {})
    reply = lines("note", answer.get("thinking")) + lines("said", answer.get("text"))
    reply += lines("note", *answer.get("notes", ()))
    if writing and not writing["text"]:
        reply += lines("note", work.activity("Looking…"))
    elif not writing and turn["problem"]:
        reply += lines("problem", "Retry gave no new answer. " * ("answer" in turn) + turn["problem"])
    said = {"user": covers + lines("said", turn["text"]), "assistant": reply or lines("note", "The answer is empty.")}
    return [{"role": role, "content": [{"type": "text", "text": text}]} for role, text in said.items()]
