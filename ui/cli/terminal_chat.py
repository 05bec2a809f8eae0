"""The loop behind `vlm chat`."""

import sys
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from vlm_pipeline.conversation import Conversation
from vlm_pipeline.errors import InputError, VlmError
from vlm_pipeline.options.image import DEFAULT_QUESTION, AttachmentOptions
from vlm_pipeline.pool import Models
from vlm_pipeline.ui.cli.answers import print_answer
from vlm_pipeline.ui.cli.console import say
from vlm_pipeline.ui.cli.named_files import files_in_question, whole_line_file, with_video

HELP = "/image FILE attaches to the next question, /clear starts again, /exit leaves. Ctrl-C stops an answer."


class TerminalChat:
    """At a terminal an error keeps the conversation. In a script it ends the run: later lines depend on it."""

    def __init__(self, models: Models, system: str | None, options: dict[str, Any], hide_stats: bool) -> None:
        _ = models.pipeline  # the model loads before the first question
        self._models, self._system, self._options, self._hide_stats = models, system, options, hide_stats
        self._interactive = sys.stdin.isatty()
        self._conversation = Conversation(models, system)
        self._images: list[str | bytes] = []
        self._attached = AttachmentOptions()
        self._shown: set[str] = set()  # naming one of these again does not attach it again

    def run(self, images: list[str | bytes], attached: AttachmentOptions) -> None:
        self._images, self._attached = images, attached
        if self._interactive:
            with suppress(ImportError):
                import readline  # noqa: F401  (gives input() editing and history)
            say(HELP)
        while (line := self._read()) not in ("/exit", "/quit"):
            try:
                self._handle(line)
            except KeyboardInterrupt:
                if not self._interactive:
                    raise
                say("Stopped.")
            except VlmError as error:
                if not self._interactive:
                    raise
                detached = " Nothing is attached now." if self._images or self._attached.video else ""
                say(f"Error: {error.template}{detached}")
                self._detach()

    def _read(self) -> str:
        try:
            return input("> " if self._interactive else "").strip()
        except EOFError:
            return "/exit"
        except UnicodeDecodeError as error:
            raise InputError(f"The input is not {error.encoding} text. Convert it, or change the locale.") from error

    def _handle(self, line: str) -> None:
        command, _, argument = line.partition(" ")
        if command == "/image":
            if not argument:
                raise InputError("/image needs a file or URL after it.")
            self._attach([whole_line_file(argument.strip()) or argument.strip().strip("'\"")])
        elif line == "/clear":
            self._conversation = Conversation(self._models, self._system)
            self._shown.clear()
            self._detach()
        elif line == "/help":
            say(HELP)
        elif file := whole_line_file(line):
            self._attach([file])
            self._ask(DEFAULT_QUESTION)
        elif line:
            self._attach(files_in_question(line, self._shown | self._attached_names()))
            self._ask(line)

    def _ask(self, question: str) -> None:
        stream = self._conversation.stream(question, self._images, **self._options, **asdict(self._attached))
        print_answer(stream, hide_stats=self._hide_stats)
        self._shown |= self._attached_names()
        self._detach()

    def _attach(self, files: list[str]) -> None:
        pictures, self._attached = with_video(files, self._attached)
        self._images += pictures

    def _attached_names(self) -> set[str]:
        return {str(each) for each in (*self._images, self._attached.video) if each}

    def _detach(self) -> None:
        self._images, self._attached = [], AttachmentOptions()
