"""An item for each record of a file of questions."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from vlm_pipeline.errors import InputError, notify
from vlm_pipeline.runs.inputs.delimited import Table
from vlm_pipeline.runs.inputs.jsonl import Record, json_records, parse_json
from vlm_pipeline.runs.inputs.lists import ListFile
from vlm_pipeline.runs.inputs.picture_lists import is_picture_name, locate
from vlm_pipeline.tasks.base import Item, Row, failure
from vlm_pipeline.tasks.options import RecordOptions
from vlm_pipeline.tasks.records import Answering

_USUAL_IMAGE_KEYS = {"image", "images", "image_path", "image_paths", "image_url", "image_file", "img", "Image"}


def record_items(task: Answering, file: ListFile) -> Iterator[Item]:
    """Yield an item for each record. One that cannot be used comes with its error as its result."""
    options, result_keys = task.options, task.result_keys
    folder = os.path.join(file.path.absolute().parent, "")  # noqa: PTH118
    clashes: set[str] = set()
    has_images = False
    for line, record in _records(file, options):
        if isinstance(record, InputError):
            yield Item({"line": line}, result=failure(record))
            continue
        fields = record
        has_images = has_images or options.image_key in record
        if not result_keys.isdisjoint(record):
            clashes |= result_keys & record.keys()
            fields = {_free_name(key, record) if key in result_keys else key: record[key] for key in record}
        try:
            item = Item(fields, _question(record, options), _images(record, options, folder))
        except InputError as error:
            item = Item(fields, result=failure(f"Line {line} {error.template}"))
        yield item
    if not has_images and "image_key" in options.changed():
        raise InputError(f"No record of {file.path} has the field {options.image_key!r}. Check [[image_key]].")
    for key in sorted(clashes):
        notify(f"The input's own {key!r} fields are kept as 'previous_{key}'.")


def _records(file: ListFile, options: RecordOptions) -> Iterator[Record]:
    with file.open() as source:
        if source.is_json:
            yield from json_records(source)
        elif source.start:
            yield from _table_records(Table(source), file.path, options)


def _table_records(table: Table, path: Path, options: RecordOptions) -> Iterator[Record]:
    key, image_key = options.input_key, options.image_key
    if not table.find_header(lambda cell: cell.casefold() == key.casefold()):
        raise InputError(
            f"{path} is not JSON, and has no column {key!r} (it starts {table.first_line()!r}). "
            "Add a header with that name, or set [[input_key]]."
        )
    table.spell_columns((key, image_key))
    others = [] if image_key in table.columns else [name for name in table.columns if name != key]
    for line, record in table.records():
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


def _question(record: Row, options: RecordOptions) -> str:
    key = options.input_key
    if key not in record:
        present = ", ".join(list(record)[:8]) or "none"
        raise InputError(f"has no field {key!r} (its fields: {present}). Add it, or set [[input_key]].")
    if not isinstance(question := record[key], str):
        raise InputError(f"has no text in its field {key!r}. Give the prompt there.")
    return question


def _images(record: Row, options: RecordOptions, folder: str) -> tuple[str, ...]:
    key = options.image_key
    if key not in record:
        others = [name for name in record if name in _USUAL_IMAGE_KEYS and record[name]]
        if others and others != [options.input_key]:
            raise InputError(
                f"has {others[0]!r} but no field {key!r}. "
                f"Rename it, set [[image_key]] {others[0]}, or give {key!r} as null to show no image."
            )
    value = record.get(key)
    if not value and value in (None, "", []):
        return ()
    if options.raw:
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
