"""Questions from a file: a task for each record."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from vlm_pipeline.answers import Answer
from vlm_pipeline.batch.inputs.jsonl import read_records
from vlm_pipeline.batch.tasks import Row, Task, failure
from vlm_pipeline.conversation import chat_prompt, user_message
from vlm_pipeline.errors import InputError
from vlm_pipeline.images.sources import is_url
from vlm_pipeline.messages import Prompt, RawPrompt
from vlm_pipeline.options.batch import RecordOptions
from vlm_pipeline.options.generation import GenerationOptions
from vlm_pipeline.options.image import AttachmentOptions, ImageOptions
from vlm_pipeline.pipeline import Pipeline
from vlm_pipeline.storage.paths import expand_home

_USUAL_IMAGE_KEYS = {"image", "images", "image_path", "image_paths", "image_url", "image_file", "img", "Image"}


@dataclass(frozen=True)
class Answering:
    options: RecordOptions
    image_options: ImageOptions
    generation: GenerationOptions

    def tasks(self, path: Path, note: Callable[[str], None]) -> Iterator[Task]:
        folder, image_key = str(path.absolute().parent), self.options.image_key
        seen: set[str] = set()
        notable = {image_key, *self._result_keys}
        for line, record in read_records(path):
            if isinstance(record, InputError):
                yield Task({"line": line}, result=failure(record))
            else:
                seen |= notable & record.keys()
                yield self._task(record, line, folder)
        if image_key not in seen and "image_key" in self.options.changed():
            raise InputError(f"No record of {path} has the field {image_key!r}. Check [[image_key]].")
        for key in sorted(seen & set(self._result_keys)):
            note(f"The input's own {key!r} fields are kept as 'previous_{key}'.")

    def prompt(self, pipeline: Pipeline, task: Task) -> Prompt:
        if self.options.raw:
            return RawPrompt(task.prompt)
        question = user_message(pipeline, task.prompt, task.images, AttachmentOptions(), self.image_options)
        return chat_prompt(self.options.system, (), question)

    def result(self, answer: Answer) -> Row:
        tagged = f"<s>{answer.text}{'</s>' if answer.finish_reason == 'stop' else ''}"
        row: Row = {"output": answer.text if self.options.output_style == "plain" else tagged}
        return row if answer.probability is None else row | {"probability": answer.probability}

    def identity(self, row: Row) -> object:
        return {key: value for key, value in row.items() if key not in self._result_keys}

    @property
    def _result_keys(self) -> tuple[str, ...]:
        return ("output", "error", "probability") if self.generation.choices else ("output", "error")

    def _task(self, record: Row, line: int, folder: str) -> Task:
        fields = {_free_name(key, record) if key in self._result_keys else key: value for key, value in record.items()}
        try:
            prompt, images = self._question(record), self._images(record)
        except InputError as error:
            return Task(fields, result=failure(f"Line {line} {error.template}"))
        return Task(fields, prompt, tuple(_resolve(image, folder) for image in images))

    def _question(self, record: Row) -> str:
        key = self.options.input_key
        if key not in record:
            present = ", ".join(list(record)[:8]) or "none"
            raise InputError(f"has no field {key!r} (its fields: {present}). Add it, or set [[input_key]].")
        if not isinstance(question := record[key], str):
            raise InputError(f"has no text in its field {key!r}. Give a string.")
        return question

    def _images(self, record: Row) -> list[str]:
        key = self.options.image_key
        others = [name for name in record if name in _USUAL_IMAGE_KEYS and record[name]]
        if others and key not in record and others != [self.options.input_key]:
            raise InputError(
                f"has {others[0]!r} but no field {key!r}. "
                f"Rename it, set [[image_key]] {others[0]}, or give {key!r} as null to show no image."
            )
        value = record.get(key)
        images = [] if value in (None, "") else value if isinstance(value, list) else [value]
        if not all(isinstance(image, str) and image for image in images):
            raise InputError(f"has no path in its field {key!r}. Give a path or a list of them.")
        if images and self.options.raw:
            raise InputError("has an image, which needs the chat template. Drop [[raw]].")
        return images


def _free_name(key: str, record: Row) -> str:
    while key in record:
        key = f"previous_{key}"
    return key


def _resolve(image: str, folder: str) -> str:
    if is_url(image):
        return image
    path = str(Path(folder, expand_home(image) if image.startswith("~/") else image))
    was_written_on_windows = "\\" in image and not os.path.lexists(path)
    return path.replace("\\", "/") if was_written_on_windows else path
