"""Questions from a file: a task for each record."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from vlm_pipeline.answers import Answer
from vlm_pipeline.errors import InputError
from vlm_pipeline.messages import Prompt, RawPrompt
from vlm_pipeline.options.generation import GenerationOptions
from vlm_pipeline.options.image import AttachmentOptions, ImageOptions
from vlm_pipeline.pipeline import Pipeline
from vlm_pipeline.pool import Models
from vlm_pipeline.prompts import chat_prompt, user_message
from vlm_pipeline.runs.inputs.delimited import Table
from vlm_pipeline.runs.inputs.jsonl import Record, json_records, parse_json
from vlm_pipeline.runs.inputs.lists import ListFile
from vlm_pipeline.runs.inputs.picture_lists import is_picture_name, locate
from vlm_pipeline.tasks.ask import stream_answer
from vlm_pipeline.tasks.base import ASSESSMENTS, Item, Requests, Row, TaskResult, assessment, check_options, failure
from vlm_pipeline.tasks.options import RecordOptions

_ASSESSMENTS = frozenset((*ASSESSMENTS, *(f"output_{name}" for name in ASSESSMENTS)))
_USUAL_IMAGE_KEYS = {"image", "images", "image_path", "image_paths", "image_url", "image_file", "img", "Image"}


@dataclass(frozen=True)
class Answering:
    options: RecordOptions
    image_options: ImageOptions
    generation: GenerationOptions

    def items(self, file: ListFile, note: Callable[[str], None]) -> Iterator[Item]:
        folder, image_key = os.path.join(file.path.absolute().parent, ""), self.options.image_key  # noqa: PTH118
        result_keys, clashes, has_images = frozenset(self._result_keys), set[str](), False
        for line, record in self._records(file, note):
            if isinstance(record, InputError):
                yield Item({"line": line}, result=failure(record))
                continue
            fields, has_images = record, has_images or image_key in record
            if not result_keys.isdisjoint(record):
                clashes |= result_keys & record.keys()
                fields = {_free_name(key, record) if key in result_keys else key: record[key] for key in record}
            try:
                item = Item(fields, self._question(record), self._images(record, folder))
            except InputError as error:
                item = Item(fields, result=failure(f"Line {line} {error.template}"))
            yield item
        if not has_images and "image_key" in self.options.changed():
            raise InputError(f"No record of {file.path} has the field {image_key!r}. Check [[image_key]].")
        for key in sorted(clashes):
            note(f"The input's own {key!r} fields are kept as 'previous_{key}'.")

    def check(self, models: Models, item: Item) -> None:
        check_options(models, item, self.image_options, self._prompt(models.pipeline, Item({}, "Hi")), self.generation)

    def perform(self, item: Item, requests: Requests) -> TaskResult:
        prompt = requests.read(lambda: self._prompt(requests.pipeline, item))
        answer = requests.collect(stream_answer(requests.models, prompt, self.generation))
        return TaskResult(self._row(item, answer), answer.notes, answer.finish_reason != "stop")

    def _prompt(self, pipeline: Pipeline, item: Item) -> Prompt:
        if self.options.raw:
            return RawPrompt(item.prompt)
        question = user_message(pipeline, item.prompt, item.images, AttachmentOptions(), self.image_options)
        return chat_prompt(self.options.system, (), question)

    def _row(self, item: Item, answer: Answer) -> Row:
        tagged = f"<s>{answer.text}{'</s>' if answer.finish_reason == 'stop' else ''}"
        row: Row = {"output": answer.text if self.options.output_style == "plain" else tagged}
        # A record's own `confidence` keeps its name, as it did before rows had one.
        found = assessment(answer, self.options.review_below)
        return row | {f"output_{name}" if name in item.fields else name: value for name, value in found.items()}

    def identity(self, row: Row) -> object:
        results = self._result_keys
        return {key: value for key, value in row.items() if key not in _ASSESSMENTS and key not in results}

    @property
    def _result_keys(self) -> tuple[str, ...]:
        return ("output", "error", "probability") if self.generation.choices else ("output", "error")

    def _records(self, file: ListFile, note: Callable[[str], None]) -> Iterator[Record]:
        with file.open() as source:
            if source.is_json:
                yield from json_records(source)
            elif source.start:
                yield from self._table_records(Table(source), file.path, note)

    def _table_records(self, table: Table, path: Path, note: Callable[[str], None]) -> Iterator[Record]:
        key, image_key = self.options.input_key, self.options.image_key
        if not table.find_header(lambda cell: cell.casefold() == key.casefold()):
            raise InputError(
                f"{path} is not JSON, and has no column {key!r} (it starts {table.first_line()!r}). "
                "Add a header with that name, or set [[input_key]]."
            )
        table.spell_columns((key, image_key))
        others = [] if image_key in table.columns else [name for name in table.columns if name != key]
        for line, record in table.records(note):
            if not isinstance(record, InputError):
                record[key] = record.get(key) or None  # as in a row of totals, which asks nothing
                if record.get(image_key, "").startswith('["'):  # several, as a CSV output holds them
                    with suppress(ValueError):
                        record[image_key] = parse_json(record[image_key])
                for name in others:
                    if is_picture_name(record.get(name)):
                        raise InputError(
                            f"{path} names pictures in its column {name!r}, and has no column {image_key!r}. "
                            f"Set [[image_key]] {name}, or add an empty column {image_key!r} to show no image."
                        )
            yield line, record

    def _question(self, record: Row) -> str:
        key = self.options.input_key
        if key not in record:
            present = ", ".join(list(record)[:8]) or "none"
            raise InputError(f"has no field {key!r} (its fields: {present}). Add it, or set [[input_key]].")
        if not isinstance(question := record[key], str):
            raise InputError(f"has no text in its field {key!r}. Give the prompt there.")
        return question

    def _images(self, record: Row, folder: str) -> tuple[str, ...]:
        key = self.options.image_key
        if key not in record:
            others = [name for name in record if name in _USUAL_IMAGE_KEYS and record[name]]
            if others and others != [self.options.input_key]:
                raise InputError(
                    f"has {others[0]!r} but no field {key!r}. "
                    f"Rename it, set [[image_key]] {others[0]}, or give {key!r} as null to show no image."
                )
        if (value := record.get(key)) in (None, "", []):
            return ()
        if self.options.raw:
            raise InputError("has an image, which needs the chat template. Drop [[raw]].")
        if isinstance(value, str):
            return (locate(value, folder),)
        if not isinstance(value, list) or not all(isinstance(image, str) and image for image in value):
            raise InputError(f"has no path in its field {key!r}. Give a path or a list of them.")
        return tuple(locate(image, folder) for image in value)


def _free_name(key: str, record: Row) -> str:
    while key in record:
        key = f"previous_{key}"
    return key
