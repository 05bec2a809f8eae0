"""From a model's name to its decoder and encoder."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from vlm_pipeline.decoders.base import Decoder
from vlm_pipeline.decoders.gguf.config import DecoderConfig
from vlm_pipeline.decoders.gguf.engine import GgufEngine
from vlm_pipeline.decoders.gguf.graph.architectures import architecture_of
from vlm_pipeline.decoders.gguf.graph.compiler import compile_decoder
from vlm_pipeline.encoders.onnx_encoder import OnnxEncoder
from vlm_pipeline.encoders.vision import Vision
from vlm_pipeline.encoders.vision_tower.compiler import compile_encoder, write_portable
from vlm_pipeline.errors import InputError, ModelError
from vlm_pipeline.gguf_format.reader import GgufFile
from vlm_pipeline.models.families import family_of
from vlm_pipeline.models.families.base import Family
from vlm_pipeline.models.pairing import check_pair, mmproj_beside
from vlm_pipeline.models.resolver import resolve
from vlm_pipeline.models.store import checkpoints
from vlm_pipeline.models.store.combinations import apply_saved
from vlm_pipeline.models.store.hub_gguf import fetch_tagged
from vlm_pipeline.models.store.manifest import DECODER, MMPROJ, Manifest
from vlm_pipeline.models.templates import correct_template
from vlm_pipeline.options.model import ENCODER_OPTIONS, EXPORTED_SUFFIXES, ModelOptions
from vlm_pipeline.runtime.devices import CPU, choose_provider
from vlm_pipeline.runtime.progress import Progress


def load_parts(options: ModelOptions, progress: Progress) -> tuple[Decoder, Vision | None]:
    options = apply_saved(options)
    if resolve(options.model).kind == "rkllm":
        from vlm_pipeline.models.rockchip.loading import load_rkllm

        return load_rkllm(options)
    files = locate(options, progress)
    decoder = open_decoder(files.decoder)
    family = open_family(files.mmproj, options, decoder) if files.mmproj else None
    vision = _load_vision(family, decoder, options, progress)
    return GgufEngine(decoder, options, progress), vision


def load_engine(options: ModelOptions, progress: Progress) -> GgufEngine:
    """The decoder alone."""
    return GgufEngine(open_decoder(locate(apply_saved(options), progress).decoder), options, progress)


def prepare_model(options: ModelOptions, progress: Progress) -> Path:
    """Do all the slow work of a first use, and return the folder that holds the model."""
    options = apply_saved(options)
    files = locate(options, progress, mend=True)
    decoder = GgufFile(files.decoder)
    compile_decoder(decoder, progress=progress)
    if files.mmproj:
        compile_encoder(open_family(files.mmproj, options, decoder), options.precision or "int8", progress)
    return files.decoder.parent


def export_encoder(options: ModelOptions, target: Path, progress: Progress) -> None:
    """A float32 graph of standard operators, whose input is a normalised (1, 3, H, W) view."""
    mmproj = locate(apply_saved(options), progress).mmproj
    if mmproj is None:
        raise ModelError(f"{options.model} has no vision encoder to export. Name a vision model.")
    write_portable(open_family(mmproj, options), target)


def open_decoder(path: Path) -> GgufFile:
    file = GgufFile(path)
    correct_template(file.metadata)
    return file


def open_family(mmproj: Path, options: ModelOptions, decoder: GgufFile | None = None) -> Family:
    file = GgufFile(mmproj)
    template = str(decoder.metadata.get("tokenizer.chat_template", "")) if decoder else ""
    family = family_of(file)(file, exact=options.precision == "fp32", template=template)
    if decoder:
        architecture_of(decoder)
        check_pair(family, decoder)
    return family


def _load_vision(family: Family | None, decoder: GgufFile, options: ModelOptions, progress: Progress) -> Vision | None:
    if options.vision_encoder and options.vision_encoder.suffix.lower() in EXPORTED_SUFFIXES:
        from vlm_pipeline.models.rockchip.encoders import EXPORTED_ENCODER_OPTIONS, load_exported_vision

        _refuse(set(options.rockchip.changed()) - set(EXPORTED_ENCODER_OPTIONS), "an .rkllm model")
        return load_exported_vision(options, DecoderConfig.of(decoder).row_width, family)
    _refuse(set(options.rockchip.changed()), "an .rkllm model or an .onnx or .rknn encoder")
    if family is None:
        _refuse(options.changed().keys() & ENCODER_OPTIONS, "a vision model")
        return None
    provider = choose_provider(options.encoder_provider or options.device)
    # GPUs lack the int8 graph's operators, and are fast without them.
    if provider != CPU and options.precision == "int8":
        raise InputError("The int8 encoder runs on the CPU only. Add [[encoder_provider=cpu]], or drop [[precision]].")
    graph = compile_encoder(family, options.precision or ("int8" if provider == CPU else "fp32"), progress)
    return Vision(family, OnnxEncoder(graph, provider, options.encoder_threads or options.threads, family.feeds))


def _refuse(names: set[str], needed: str) -> None:
    if names:
        raise InputError(f"[[{min(names)}]] only applies to {needed}. Drop it, or change the model.")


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
    return ModelFiles(files.decoder) if encoder and options.rockchip.family and files.look_beside else files


def _own_files(options: ModelOptions, progress: Progress, mend: bool) -> ModelFiles:
    source = resolve(options.model)
    if source.kind in ("checkpoint", "hub_checkpoint"):
        return _converted(checkpoints.fetch(source, options.quant, progress, mend=mend))
    if options.quant:
        raise InputError(f"[[quant]] applies when a checkpoint is converted, and {options.model} already is. Drop it.")
    if source.kind == "hub_gguf":
        return _converted(fetch_tagged(source, progress, mend=mend))
    return _converted(source.path) if source.kind == "converted" else ModelFiles(source.path, look_beside=True)


def _converted(folder: Path) -> ModelFiles:
    return ModelFiles(folder / DECODER, folder / MMPROJ if MMPROJ in Manifest.read(folder).files else None)
