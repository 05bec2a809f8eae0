"""The text reader in the store: VLM_HOME/models/pp-ocr/fp32/. It is checked in full before it is used."""

import json
import shutil
from pathlib import Path
from typing import TYPE_CHECKING

from vlm_pipeline.errors import ModelError, VlmError, notify, template_of
from vlm_pipeline.models.store.manifest import MANIFEST, DamagedModelError
from vlm_pipeline.ocr.files import CHARACTERS, DETECTION, RECOGNITION
from vlm_pipeline.runtime.progress import Progress
from vlm_pipeline.storage import atomic
from vlm_pipeline.storage.cache import Checksums
from vlm_pipeline.storage.formats import read_record
from vlm_pipeline.storage.paths import vlm_home

if TYPE_CHECKING:
    from vlm_pipeline.models.store.reader_origins import ReaderOriginal

NAME = "pp-ocr"
FORMAT_VERSION = 1


def location() -> Path:
    """Where the store keeps the reader, or would."""
    return vlm_home() / "models" / NAME / "fp32"


def fetch(progress: Progress) -> Path:
    """The folder of a sound copy. Only a first use, or replacing a damaged one, touches the network."""
    folder = location()
    if not folder.is_dir():
        _store(_obtain(None, progress), unless_sound=True)
    elif problem := damage():
        notify(f"{problem}. Fetching the text reader again.")
        source = Path(_source())
        try:
            _store(_obtain(source if source.is_absolute() and source.is_dir() else None, progress), unless_sound=True)
        except VlmError as error:
            raise DamagedModelError(f"{problem}, and cannot be replaced. {template_of(error)}") from error
    return folder


def copy_from(source: Path, progress: Progress) -> Path:
    """Store the reader whose files are in `source`. A stored one is replaced only by one that passes its self-check."""
    _store(_obtain(source, progress), unless_sound=False)
    return location()


def remove() -> Path:
    """Delete the stored reader, and return where it was."""
    if not location().is_dir():
        raise ModelError(f"{NAME} is not in the store. See `vlm list`.")
    atomic.remove(location())
    return location()


def damage() -> str | None:
    """What is wrong with the stored copy, if anything is."""
    _source()  # A newer format is refused, and not taken for damage.
    record = Checksums.read(location())
    return record.damage(location()) if record else f"{location()} has lost its checksums"


def _source() -> str:
    """The repositories or the folder that the stored copy came from. It is empty if the manifest is damaged."""
    record = read_record(location() / MANIFEST, FORMAT_VERSION, ModelError) or {}
    return str(record.get("source", ""))


def _obtain(source: Path | None, progress: Progress) -> "ReaderOriginal":
    from vlm_pipeline.models.store import reader_origins  # It is slow to import, and a stored copy does without.

    return reader_origins.from_folder(source) if source else reader_origins.from_hub(progress)


def _store(original: "ReaderOriginal", *, unless_sound: bool) -> None:
    from vlm_pipeline.ocr.loading import open_reader

    folder = location()
    with atomic.locked(folder):
        if unless_sound and folder.is_dir() and not damage():  # Another process was quicker.
            return
        with atomic.staged(folder) as draft:
            shutil.copyfile(original.detection, draft / DETECTION)
            shutil.copyfile(original.recognition, draft / RECOGNITION)
            (draft / CHARACTERS).write_text(json.dumps(original.characters), encoding="ascii")
            manifest = {"format_version": FORMAT_VERSION, "source": original.source}
            (draft / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n", encoding="ascii")
            try:
                open_reader(draft, threads=1, quantised=False)
            except VlmError as error:
                raise ModelError(f"{template_of(error)} The files of {original.source} were not stored.") from error
            Checksums.sign(draft, NAME)
