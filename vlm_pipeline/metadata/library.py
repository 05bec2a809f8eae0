"""The XMP sidecars of a photo library. Pictures are never changed, and what the owner wrote is never hidden."""

import os
import stat
from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from vlm_pipeline.errors import InputError, VlmError
from vlm_pipeline.images.suffixes import RAW_SUFFIXES, split_name
from vlm_pipeline.metadata.claims import claimed_folders
from vlm_pipeline.metadata.ledger import VERSION, Ledger
from vlm_pipeline.metadata.merge import Description, Sources, has_stale_mirror, merge
from vlm_pipeline.metadata.reading import read_embedded, read_sidecar
from vlm_pipeline.metadata.sidecar_names import Naming, PhotoFile, SidecarNames
from vlm_pipeline.metadata.xmp import Xmp
from vlm_pipeline.storage.atomic import replacing
from vlm_pipeline.storage.formats import check_version


@dataclass
class WriteResult:
    """How writing one photo's sidecars went."""

    problems: list[VlmError] = field(default_factory=list)  # one for each sidecar that was left alone
    kept_caption: bool = False  # an earlier caption stands in place of the new one


class SidecarLibrary:
    """One run's view of the sidecars in some folders. While it is entered, other runs are refused there."""

    def __init__(self, folders: Collection[str], naming: Naming = "auto") -> None:
        self._folders = folders
        self._names = SidecarNames(folders, naming)
        self._claim = ExitStack()

    def __enter__(self) -> Self:
        self._claim.enter_context(claimed_folders(self._folders))
        return self

    def __exit__(self, *_: object) -> None:
        self._claim.close()

    def has(self, picture: str, run: str) -> bool:
        """Whether all of the photo's sidecars still hold what this run said of the picture as it is now."""
        try:
            sidecars = self._sidecars(self._names.files(picture))
            return all(_is_done(Ledger(read_sidecar(sidecar)), picture, run) for sidecar in sidecars)
        except InputError:
            return False

    def write(self, picture: str, new: Description | None, run: str, overwrite: bool = False) -> WriteResult:
        """Merge `new` into each of the photo's sidecars that lacks it.

        `run` is a digest of the settings. With `overwrite`, vlm's earlier text is replaced. For a photo that the
        library `has`, pass None: its sidecars are only mended, if they hide something of the owner's.
        """
        files, written = self._names.files(picture), WriteResult()
        packets: dict[str, list[Xmp]] = {}
        for sidecar, served in self._sidecars(files).items():
            try:
                xmp = read_sidecar(sidecar) if os.path.lexists(sidecar) else Xmp()
                ledger = Ledger(xmp)
                check_version(sidecar, ledger.version, VERSION)
                is_done = _is_done(ledger, picture, run)
                is_sound = ledger.version == VERSION and not has_stale_mirror(xmp)
                if (is_done and is_sound and not overwrite) or (new is None and not is_done):
                    continue
                _check_writable(sidecar)
                # Read once, so that no sidecar is merged from another that this call has already changed.
                packets = packets or {file.path: _packets(file) for file in files}
                related = [packet for path in packets if path not in served for packet in packets[path]]
                sources = Sources([packets[path] for path in served], related)
                written.kept_caption |= merge(xmp, sources, new or Description(), picture, run, overwrite)
                with replacing(Path(sidecar).resolve()) as draft:
                    draft.write(xmp.to_bytes())
            except VlmError as error:
                written.problems.append(error)
        return written

    def _sidecars(self, files: list[PhotoFile]) -> dict[str, list[str]]:
        """Each sidecar to write, and the files that it serves, a RAW file first."""
        served: dict[str, list[str]] = {}
        for file in sorted(files, key=lambda file: split_name(file.path)[1] not in RAW_SUFFIXES):
            for sidecar in self._names.targets(file):
                served.setdefault(sidecar, []).append(file.path)
        return served


def _is_done(ledger: Ledger, picture: str, run: str) -> bool:
    return run in ledger.runs and not ledger.has_losses() and not ledger.is_outdated(picture)


def _packets(file: PhotoFile) -> list[Xmp]:
    embedded = read_embedded(file.path)
    if not embedded.is_whole:
        raise InputError(
            f"Cannot read all the metadata in {file.path}, and a sidecar would hide it, so none is written. "
            "Repair it with ExifTool, or export the picture again."
        )
    return [*map(read_sidecar, filter(None, (*file.sidecars, file.shared))), embedded.xmp]


def _check_writable(sidecar: str) -> None:
    """Replacing a file needs no permission on the file itself, and root needs none at all."""
    path = Path(sidecar)
    if path.exists() and not (path.stat().st_mode & (stat.S_IWUSR | stat.S_IWGRP) and os.access(path, os.W_OK)):
        raise InputError(f"{sidecar} is read-only, so it is left alone. Make it writable.")
