"""Chat, beside what the model sees."""

import shutil
from pathlib import Path
from typing import Any, ClassVar

import gradio as gr

from vlm_pipeline.errors import InputError
from vlm_pipeline.options.fields import declared
from vlm_pipeline.options.generation import GenerationOptions
from vlm_pipeline.options.image import ImageOptions
from vlm_pipeline.samples import SAMPLES
from vlm_pipeline.ui.web.settings import Typed
from vlm_pipeline.ui.web.tabs.base import EVENT, Tab, View, escaped, panel, status, url_of
from vlm_pipeline.ui.web.work.chat import ChatTurn, ChatWork

EXAMPLES = {
    "chelsea.png": "What animal is this?",
    "rocket.jpg": "What is happening here?",
    "receipt.png": "What is the total?",
    "chart.png": "Which fruit sold best?",
}
_ANSWER = ("system", "max_new_tokens", "schema", "extraction", "date_order", "choices", "regex", "answer_start", "stop")


class ChatTab(Tab[ChatWork]):
    title, kind = "Chat", ChatWork
    busy_seconds = 0.25
    sections: ClassVar = {
        "": ("model", "detail"),
        "Documents and video": ("pages", "frames"),
        "Prompt and answer format": (*_ANSWER, "enable_thinking"),
        "Image preparation": list(declared(ImageOptions)),
        "Sampling": [name for name in declared(GenerationOptions) if name not in ("logprobs", "draft")],
    }

    def build(self) -> None:
        with gr.Row():
            with gr.Column(scale=5, min_width=320):
                self._build_conversation()
            with gr.Column(scale=2, min_width=280):
                self.seen = gr.Gallery(
                    label="What the model sees",
                    object_fit="contain",
                    buttons=[],
                    height=340,
                    visible=False,
                    elem_id="seen",
                )
                self.timings = panel()
                self.build_settings()
        self._build_events()

    def _build_conversation(self) -> None:
        examples: Any = [{"text": text, "icon": {"url": f"samples/{name}"}} for name, text in EXAMPLES.items()]
        self.log = gr.Chatbot(
            show_label=False,
            label="Conversation",
            height="calc(100dvh - 280px)",
            min_height=380,
            render_markdown=False,
            latex_delimiters=[],
            buttons=[],
            feedback_options=None,
            elem_id="log",
            placeholder="Attach a picture, a PDF or a video, and ask about it. Or try one of these.",
            examples=examples,
        )
        self.notice = panel()
        self.box = gr.MultimodalTextbox(
            show_label=False,
            label="Question",
            placeholder="Ask about a picture…",
            file_count="multiple",
            submit_btn="Send",
            max_plain_text_length=1 << 30,  # Otherwise long pasted text becomes a file.
            elem_id="question",
        )
        gr.HTML('<p class="status">A file is still uploading. Send once it is there.</p>', elem_id="uploading")
        with gr.Row(elem_classes="actions"):
            self.show_camera, self.stop, self.retry, self.take_back, self.clear, self.restore = (
                gr.Button(label, size="md")
                for label in ("Webcam", "Stop", "Retry", "Edit question", "Clear", "Undo clear")
            )
        self.camera = gr.Image(sources=["webcam"], type="filepath", image_mode=None, label="Webcam", visible=False)

    def _build_events(self) -> None:
        box, camera = self.box, self.camera
        self.on([box.submit], self._ask, [box], [box])
        drafting: dict[str, Any] = {"is_quiet": True, "trigger_mode": "always_last"}
        self.on([box.change], self._keep_draft, [box, self.is_restored], **drafting)
        self.on([self.log.example_select], self._ask_example)
        self.on([self.stop.click], ChatWork.stop)
        self.on([self.retry.click], ChatWork.retry)
        self.on([self.take_back.click], self._take_back, [], [box])
        self.on([self.clear.click, self.log.clear], ChatWork.clear)
        self.on([self.restore.click], ChatWork.restore)
        self.show_camera.click(lambda: gr.update(visible=True), None, camera, **EVENT)
        self.on([camera.input], self._attach_photo, [box, camera], [box, camera])

    def view(self, work: ChatWork) -> View:
        turns, is_busy = list(work.turns), work.is_busy
        loading = work.job.loading if work.job else ""
        answer: dict[str, Any] = next((turn["answers"][-1] for turn in reversed(turns) if turn["answers"]), {})
        seen = [(str(work.visitor.folder / file), label) for file, label, _ in answer.get("seen", ())]
        return {
            self.log: {"value": [each for turn in turns for each in _messages(turn, work.visitor.folder, loading)]},
            self.notice: status("", self.problem(work)),
            self.seen: {"value": seen, "visible": bool(seen), "columns": 1 if len(seen) < 2 else 2},
            self.timings: {"value": _timings(answer) if answer else ""},
            self.stop: {"interactive": is_busy},
            self.retry: {"interactive": bool(turns) and not is_busy},
            self.take_back: {"interactive": bool(turns) and not is_busy},
            self.clear: {"interactive": bool(turns)},
            self.restore: {"visible": bool(work.data.get("cleared")) and not turns},
        }

    def restored(self, work: ChatWork) -> View:
        return super().restored(work) | self._draft(work)

    def _draft(self, work: ChatWork) -> View:
        draft = work.data.get("draft", {})
        files = [work.visitor.folder / file for file in draft.get("files", ())]
        value = {"text": draft.get("text", ""), "files": [str(file) for file in files if file.exists()]}
        return {self.box: {"value": value}} if any(value.values()) else {}

    def _keep_draft(self, work: ChatWork, box: dict[str, Any], is_restored: bool) -> None:
        if is_restored:
            work.data["draft"] = {"text": box["text"], "files": list(map(work.visitor.stored_name, box["files"]))}

    def _ask(self, work: ChatWork, box: dict[str, Any], typed: Typed) -> View:
        if work.visitor.lost_upload:
            work.visitor.lost_upload = False
            raise InputError("A file did not arrive, so nothing was asked. Attach it again, or send without it.")
        work.ask(box["text"], box["files"], typed)
        return {self.box: {"value": None}}

    def _ask_example(self, work: ChatWork, typed: Typed, event: Any) -> None:
        name, question = list(EXAMPLES.items())[event.index]
        work.ask(question, [shutil.copyfile(SAMPLES / name, work.visitor.new_path(name))], typed)

    def _take_back(self, work: ChatWork) -> View:
        work.take_back()
        return self._draft(work)

    def _attach_photo(self, work: ChatWork, box: dict[str, Any], photo: str | None) -> View:
        value = box | {"files": [*box["files"], photo]}
        return {self.box: {"value": value}, self.camera: {"value": None, "visible": False}} if photo else {}


def _messages(turn: ChatTurn, folder: Path, loading: str) -> list[dict[str, Any]]:
    """Every piece of text is escaped, so a model's or a visitor's markup stays text."""
    covers = "".join(
        f'<figure><img src="{url_of(folder / cover)}" alt="">'
        f"<figcaption>{escaped(Path(file).name)}</figcaption></figure>"
        for file, cover in zip(turn["files"], turn["covers"], strict=True)
    )
    writing, answers = turn.get("writing"), turn["answers"]
    shown, earlier = (writing, answers) if writing else (answers[-1] if answers else {}, answers[:-1])
    reply = _folded("Thinking", [shown["thinking"]] if shown.get("thinking") else [])
    reply += _said(shown["text"]) if shown.get("text") else _small(loading or "Looking…") * bool(writing)
    if shown.get("confidence") is not None:
        reply += _small(f"Confidence {shown['confidence']:.2f}")
    reply += "".join(map(_small, shown.get("notes", ())))
    reply += _folded("Earlier answers", [each["text"] for each in earlier])
    if turn["problem"]:
        kept = "Retry gave no new answer. " * bool(answers)
        reply += f'<p class="problem">{kept}{escaped(turn["problem"])}</p>'
    question = f'<div class="covers">{covers}</div>' * bool(covers) + _said(turn["question"])
    said = (("user", question), ("assistant", reply or _small("The answer is empty.")))
    return [{"role": role, "content": [{"type": "text", "text": text}]} for role, text in said]


def _said(text: str) -> str:
    return f'<p class="said" dir="auto">{escaped(text)}</p>'


def _small(text: str) -> str:
    return f'<p class="status">{escaped(text)}</p>'


def _folded(title: str, texts: list[str]) -> str:
    return f"<details><summary>{title}</summary>{''.join(map(_said, texts))}</details>" if texts else ""


def _timings(answer: dict[str, Any]) -> str:
    stages = answer["timings"].items()
    bar = "".join(f'<i class="{name}" style="flex: {1000 * seconds:.0f}"></i>' for name, seconds in stages)
    legend = "".join(f'<span><i class="{name}"></i>{name} <b>{seconds:.2f} s</b></span>' for name, seconds in stages)
    tokens = _small(f"{answer['prompt_tokens']} tokens in, {answer['completion_tokens']} out")
    views = "".join(map(_small, dict.fromkeys(summary for _, _, summary in answer["seen"])))
    return f'{views}<div class="timings"><div class="bar">{bar}</div>{legend}</div>{tokens}'
