"""Finds the GGUF files that a model's name stands for."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from vlm_pipeline.errors import InputError
from vlm_pipeline.models.pairing import mmproj_beside
from vlm_pipeline.models.store import checkpoints
from vlm_pipeline.models.store.hub_gguf import fetch_tagged
from vlm_pipeline.models.store.manifest import DECODER, MMPROJ, Manifest
from vlm_pipeline.options.model import EXPORTED_SUFFIXES, ModelOptions
from vlm_pipeline.runtime.progress import Progress
from vlm_pipeline.storage.paths import expand_home


@dataclass(frozen=True)
class ModelFiles:
    decoder: Path
    known_mmproj: Path | None = None
    look_beside: bool = False

    @cached_property
    def mmproj(self) -> Path | None:
        """Looked for only when asked, so that doubt about it does not stop work on the decoder alone."""
        return mmproj_beside(self.decoder) if self.look_beside else self.known_mmproj


def locate(options: ModelOptions, progress: Progress, *, mend: bool = False) -> ModelFiles:
    files = _own_files(options, progress, mend)
    encoder = options.vision_encoder
    if encoder and encoder.suffix.lower() not in EXPORTED_SUFFIXES:
        return ModelFiles(files.decoder, encoder)
    # An exported encoder with its --family needs no mmproj.
    return ModelFiles(files.decoder) if encoder and options.family and files.look_beside else files


def _own_files(options: ModelOptions, progress: Progress, mend: bool) -> ModelFiles:
    path = expand_home(options.model)
    tagged = None if path.exists() else checkpoints.TAGGED_ID.fullmatch(options.model)
    is_file = path.is_file() or path.suffix.lower() == ".gguf"
    if not (tagged or is_file or (path / DECODER).is_file()):
        return _converted(checkpoints.fetch(options.model, options.quant, progress, mend=mend))
    if options.quant:
        raise InputError(f"--quant applies when a checkpoint is converted, and {path} already is. Drop it.")
    if tagged:
        return _converted(fetch_tagged(tagged[1], tagged[2], progress, mend=mend))
    return ModelFiles(path, look_beside=True) if is_file else _converted(path)


def _converted(folder: Path) -> ModelFiles:
    return ModelFiles(folder / DECODER, folder / MMPROJ if MMPROJ in Manifest.read(folder).files else None)
