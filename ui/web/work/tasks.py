"""Captions, fields and pages: the task behind each, its corrections and its downloads."""

import io
import json
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import Any
from zipfile import ZIP_DEFLATED, ZipFile

from jsonschema import Draft202012Validator
from referencing import Registry
from referencing.exceptions import Unresolvable

from vlm_pipeline.errors import InputError
from vlm_pipeline.options.generation import GenerationOptions
from vlm_pipeline.options.image import ImageOptions
from vlm_pipeline.options.model import READING_MODEL
from vlm_pipeline.runs.export.sidecars import sidecar_of
from vlm_pipeline.runs.export.tables import TABLE_FORMATS
from vlm_pipeline.runs.inputs.pages import file_items
from vlm_pipeline.runs.rows import encode_row, flat_row
from vlm_pipeline.tasks.base import ASSESSMENTS, Item, Row, Task
from vlm_pipeline.tasks.caption.options import CaptionOptions
from vlm_pipeline.tasks.caption.task import Captioning
from vlm_pipeline.tasks.extract.options import ExtractOptions
from vlm_pipeline.tasks.extract.task import Extracting
from vlm_pipeline.tasks.options import SceneOptions
from vlm_pipeline.tasks.read.options import ReadOptions
from vlm_pipeline.tasks.read.task import Reading
from vlm_pipeline.tasks.read.transcript import SUFFIXES, Transcript
from vlm_pipeline.ui.web.settings import keywords_of
from vlm_pipeline.ui.web.work.runs import ListedItem, RunWork


class CaptionWork(RunWork):
    name = "caption"

    def task(self, keywords: dict[str, Any]) -> Task:
        own = keywords | {"style": None} if keywords.get("prompt") else keywords
        return Captioning(CaptionOptions.of(own), ImageOptions.of(keywords), GenerationOptions.of(keywords))

    def items_of(self, file: Path, keywords: dict[str, Any]) -> list[Item]:
        return file_items(file, keywords.get("pages"), SceneOptions.of(keywords))

    def correct(self, label: str, text: str) -> None:
        item = self.find(label)
        if item and item.entry and item.is_done:
            self.store.edit(item.entry, {"caption": text})

    def revert(self, label: str) -> None:
        item = self.find(label)
        if item and item.entry:
            self.store.revert(item.entry)

    def listed(self) -> list[ListedItem]:
        """The model's confidence does not apply to an edited caption."""
        items = super().listed()
        for item in (item for item in items if item.is_edited):
            for name in (*ASSESSMENTS, "finish_reason"):
                item.row.pop(name, None)
            item.row["edited"] = True
        return items

    def export(self, kind: str) -> tuple[str, bytes]:
        if kind != "zip":
            return f"captions.{kind}", _table(self.rows(), kind)
        done = (row for row in self.rows() if "error" not in row)
        sidecars = groupby(done, lambda row: (row["path"], sidecar_of(row).name))
        return "captions.zip", _archive((name, _sidecar_text(list(rows))) for (_, name), rows in sidecars)


class ExtractWork(RunWork):
    """`data` also has the doubted values that the visitor has `confirmed`, by file and field."""

    name = "extract"

    def task(self, keywords: dict[str, Any]) -> Task:
        return Extracting(ExtractOptions.of(keywords), ImageOptions.of(keywords))

    def items_of(self, file: Path, keywords: dict[str, Any]) -> list[Item]:
        return [Item({}, images=(str(file),))]

    def correct(self, label: str, field: str, text: str) -> None:
        """Set a field to what was typed. If that is its value already, it is no longer doubtful."""
        item = self.find(label)
        if item and item.entry and field in item.row.get("fields", ()):
            value = self._value(field, text.strip())
            self.store.edit(item.entry, {f"fields.{field}": value})
            self.data.setdefault("confirmed", {}).setdefault(label, {})[field] = value

    def listed(self) -> list[ListedItem]:
        items = super().listed()
        for item in (item for item in items if item.is_done):
            checked = self.checked(item)
            item.row["doubts"] = {name: why for name, why in item.row["doubts"].items() if name not in checked}
            item.row["doubtful"] = list(item.row["doubts"])
        return items

    def checked(self, item: ListedItem) -> set[str]:
        """Return the fields whose present value the visitor typed or confirmed."""
        confirmed = self.data.get("confirmed", {}).get(item.label, {})
        return {name for name, value in item.row["fields"].items() if name in confirmed and confirmed[name] == value}

    def export(self, kind: str) -> tuple[str, bytes]:
        return f"fields.{kind}", _table(self.rows(), kind)

    def _value(self, field: str, text: str) -> Any:
        """Return the first reading of the text that the field's schema accepts."""
        schema = ExtractOptions.of(keywords_of(self.data["run"]["typed"])).schema
        # Without an empty registry, a visitor's $ref would be downloaded.
        validator = Draft202012Validator(
            schema, registry=Registry(), format_checker=Draft202012Validator.FORMAT_CHECKER
        )
        check = validator.evolve(schema=schema.get("properties", {}).get(field, {}))
        readings: list[Any] = [text or None]
        with suppress(ValueError, RecursionError):
            readings.append(json.loads(text, parse_constant=str))
        try:
            for reading in readings:
                if reading is None or check.is_valid(reading):
                    return reading
        except Unresolvable:
            raise InputError(f"“{field}” refers to a definition that the schema lacks. Put it under $defs.") from None
        raise InputError(
            f"“{field}” cannot be {text[:80]!r}. Write a number as 1234.50, a date as 2024-03-14, and a list as JSON."
        )


class ReadWork(RunWork):
    name = "read"

    def task(self, keywords: dict[str, Any]) -> Task:
        return Reading(ReadOptions.of(keywords))

    def model(self, keywords: dict[str, Any]) -> str:
        return READING_MODEL

    def export(self, kind: str) -> tuple[str, bytes]:
        """A document that is not finished says which pages it lacks."""
        done = {row["path"] for row in self.rows()}
        rows = [item.row if item.entry else item.row | {"error": "It has not been read yet."} for item in self.listed()]
        suffix = next(suffix for name, suffix in SUFFIXES.items() if name == kind)
        texts = [
            (Path(name).stem + suffix, getattr(Transcript.of(name, pages), kind))
            for name, pages in groupby(rows, lambda row: row["path"])
            if name in done
        ]
        return (texts[0][0], texts[0][1].encode(errors="replace")) if len(texts) == 1 else ("text.zip", _archive(texts))


def _sidecar_text(rows: list[Row]) -> str:
    """Return a picture's caption, or a video's subtitles."""
    return _table(rows, "srt").decode() if "start" in rows[0] else str(rows[0]["caption"])


def _table(rows: list[Row], kind: str) -> bytes:
    if kind == "jsonl":
        return b"".join(map(encode_row, rows))
    file = io.BytesIO()
    TABLE_FORMATS[f".{kind}"].write(lambda: map(flat_row, rows), file)
    return file.getvalue()


def _archive(files: Iterable[tuple[str, str]]) -> bytes:
    uses: Counter[str] = Counter()
    data = io.BytesIO()
    with ZipFile(data, "w", ZIP_DEFLATED) as zipped:
        for name, text in files:
            uses[name.lower()] += 1
            # a.jpg and a.png would share a.txt, so the later ones go in numbered folders.
            folder = f"{uses[name.lower()]}/" if uses[name.lower()] > 1 else ""
            zipped.writestr(folder + name, text.encode(errors="replace"))
    return data.getvalue()
