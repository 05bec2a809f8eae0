"""Takes up what releases stored before there was one store: run states of versions 1 and 2, and pages in .vlm-read."""

import hashlib
import json
import struct
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from vlm_pipeline.options.model import READING_MODEL, ModelOptions
from vlm_pipeline.runs.items import file_digest, stamp_of
from vlm_pipeline.runs.rows import clean_line, encode_row, parse_row
from vlm_pipeline.runs.settings import RunSettings, model_settings
from vlm_pipeline.runs.state import RunState
from vlm_pipeline.runs.store import FORMAT_VERSION
from vlm_pipeline.runtime.progress import silent
from vlm_pipeline.storage.atomic import replacing
from vlm_pipeline.storage.cache import digest
from vlm_pipeline.storage.fingerprints import file_stamp
from vlm_pipeline.storage.formats import read_record
from vlm_pipeline.storage.paths import as_path
from vlm_pipeline.tasks.base import Row
from vlm_pipeline.tasks.read.transcript import SUFFIXES, Transcript

STATE = "state.json"

# Those releases recorded every option, chosen or not. These were the defaults; any other's was None, 0, or empty.
_MODEL_DEFAULTS: Row = {
    **dict.fromkeys(("model", "quant", "vision_encoder", "precision", "max_context_len", "lora", "family")),
    **dict.fromkeys(
        ("embedding_width", "encoder_input_shape", "img_start_token", "img_end_token", "img_content_token")
    ),
    **{"merge_blank": False, "lora_scale": 1.0, "n_keep": -1, "role": "user", "keep_history": True},
}
_READ_DEFAULTS: Row = _MODEL_DEFAULTS | {"text_layer": True, "prompt": None}
_DEFAULTS: Row = {
    **_READ_DEFAULTS,
    **{"input_key": "query", "image_key": "image", "output_style": "plain", "detail": "auto", "sampling": "greedy"},
    **{"top_p": 1.0, "repeat_penalty": 1.0, "mirostat_tau": 5.0, "mirostat_eta": 0.1, "extraction": "auto"},
    "skip_special_token": True,
}
_IDENTITY = ("model", "quant", "vision_encoder", "precision")
_STAMP = struct.Struct("<16sI")  # An item's key and its stamp, in the file `stamps` of version 2.


def adopt_rows(state: RunState, journal: Path) -> None:
    """Store the rows of an earlier release's run. The new version is left where that release looks for it."""
    store = state.store
    old = read_record(store.folder / STATE, FORMAT_VERSION) or {}
    if old.get("format_version") == FORMAT_VERSION:
        return
    if "settings" in old and not store.fact("settings"):
        with store.transaction() as sql:
            settings_id = store.settings_id(_settings(old))
            state.adopt(_rows(state, journal, old), settings_id)
            sql.execute("UPDATE entries SET overwrite = ?", (settings_id if old.get("overwriting_since") else None,))
            store.record("settings", settings_id)
            store.record("has_adopted", True)
            table = store.folder.with_name(store.folder.stem[1:])
            if table.is_file() and hashlib.sha256(table.read_bytes()).hexdigest() == old.get("table_digest"):
                store.record("digest", file_digest(table))
    with replacing(store.folder / STATE) as file:
        file.write(encode_row({"format_version": FORMAT_VERSION}))


def unfinished_overwrite(folder: Path, now: RunSettings) -> int | None:
    """Return when an earlier release began to overwrite sidecars with these settings, in ns, if it did not finish."""
    old = read_record(folder / STATE, FORMAT_VERSION) or {}
    return old.get("overwriting_since") if "settings" in old and not _settings(old).difference(now) else None


def adopt_pages(state: RunState, names: dict[str, str], sources: dict[str, str]) -> None:
    """Store the pages that an earlier release read from these sources with the options that are chosen now."""
    store = state.store
    folders = {path: store.folder / digest(name) for path, name in names.items()}
    left = {path: folder for path, folder in folders.items() if folder.is_dir() and not store.fact(folder.name)}
    if not left:
        return
    now = state.settings
    chosen = {name: now.values[name] for name in now.chosen if name in _READ_DEFAULTS}
    if "model" not in chosen:
        model = ModelOptions.of(chosen | {"model": READING_MODEL})
        chosen |= {name: value for name, value in model_settings(model, silent).values.items() if name in _IDENTITY}
    known = {key for _, key in store.select("entries.key")}
    for path, folder in left.items():
        stamp = stamp_of([sources[path]])
        wanted = digest(stamp, sorted((_READ_DEFAULTS | chosen).items()))
        records = {file.stem: read_record(file, 1) or {} for file in folder.glob("*.json")}
        rows = [each["row"] | {"path": path} for each in records.values() if _is_page(each) and each["key"] == wanted]
        pages = [(state.key(row), row, encode_row(row), stamp) for row in rows if state.key(row) not in known]
        with store.transaction():
            state.adopt(pages, state.settings_id)
            store.record(folder.name, bool(rows))
            for suffix in SUFFIXES.values():
                name, written = Path(names[path] + suffix).as_posix(), records.get(f"written{suffix}", {})
                if {"source", "pages", "digests"} <= written.keys() and not store.fact(name):
                    source = sources[path] if rows and not Path(written["source"]).exists() else written["source"]
                    record = {"source": source, "stamp": stamp, "rows": len(written["pages"])}
                    store.record(name, dict.fromkeys(written["digests"], record | {"content": file_digest(source)}))


def _is_page(record: Row) -> bool:
    """Those pages had no checksum, so one counts only if it can be written out."""
    try:
        row = record["row"]
        return bool(record["key"] and Transcript.of("", [row]).html and {"page", "problems", "blocks"} <= row.keys())
    except (LookupError, TypeError, ValueError, AttributeError):
        return False


def _settings(old: Row) -> RunSettings:
    values = dict(old["settings"])
    values["command"] = "batch" if "input_key" in values else "caption"
    if values.get("style") == "short" and not values.get("prompt"):
        values["style"] = None
    defaults = _DEFAULTS | {"max_new_tokens": 2048 if "input_key" in values else 1024}
    presentation = {name: values.pop(name) for name in ("prefix", "suffix") if name in values}
    chosen = [name for name, value in values.items() if (value or None) != (defaults.get(name) or None)]
    return RunSettings.of(values, chosen, presentation)


def _rows(state: RunState, journal: Path, old: Row) -> Iterator[tuple[bytes, Row, bytes, int | None]]:
    if not journal.exists():
        return
    stamps: dict[bytes, int] = {}
    paths: dict[bytes, str] = {}
    if old.get("stamps") is not None:
        stamps, paths = _version_1_stamps(state, set(old["stamps"]))
    with suppress(FileNotFoundError):
        data = (state.store.folder / "stamps").read_bytes()
        stamps = dict(_STAMP.iter_unpack(data[: len(data) - len(data) % _STAMP.size])) | stamps
    if paths:
        with replacing(journal) as draft, journal.open("rb") as file:
            for line in file:
                row = parse_row(line)
                path = row and paths.get(state.key(row))
                draft.write(encode_row(row | {"path": path}) if row and path else line)
    with journal.open("rb") as file:
        for line in file:
            row = parse_row(line)
            if row:
                key = state.key(row)
                yield key, row, clean_line(line), stamps.get(key)


def _version_1_stamps(state: RunState, unchanged: set[str]) -> tuple[dict[bytes, int], dict[bytes, str]]:
    """Return each item's stamp, and today's spelling of each path that the locale of the time spelt otherwise."""
    stamps, paths = {}, {}
    for item in (item for item in state.items if item.images):
        spellings = _spellings(item.fields)
        found = next((row for row in spellings if _version_1_stamp(state, row, item.images) in unchanged), None)
        stamps[state.key(item.fields)] = stamp_of(item.images) ^ (found is None)
        if found is not None and found != item.fields:
            paths[state.key(found)] = item.fields["path"]
    return stamps, paths


def _spellings(fields: Row) -> list[Row]:
    path = fields.get("path")
    if not isinstance(path, str) or path.isascii():
        return [fields]
    names = [path, as_path(path)]
    with suppress(UnicodeError):
        data = path.encode("utf-8", "surrogateescape")
        names += [data.decode(encoding, "surrogateescape") for encoding in ("ascii", "latin-1")]
    return [fields | {"path": name} for name in names]


def _version_1_stamp(state: RunState, fields: Row, images: Iterable[object]) -> str:
    identity = fields if state.task.command == "batch" else state.task.identity(fields)
    key = hashlib.blake2b(json.dumps(identity, sort_keys=True).encode(), digest_size=16).digest()
    stamp = hashlib.blake2b(key, digest_size=8)
    for image in images:
        with suppress(OSError, ValueError):
            stamp.update(b"%d,%d;" % file_stamp(str(image)))
    return stamp.hexdigest()
