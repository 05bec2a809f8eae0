"""From a model's name to its decoder and encoder."""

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
from vlm_pipeline.models.pairing import check_pair
from vlm_pipeline.models.resolver import locate
from vlm_pipeline.models.store.combinations import apply_saved
from vlm_pipeline.options.fields import flag
from vlm_pipeline.options.model import EXPORTED_SUFFIXES, ModelOptions
from vlm_pipeline.options.rockchip import RockchipOptions
from vlm_pipeline.runtime.devices import CPU, choose_provider
from vlm_pipeline.runtime.progress import Progress


def load_parts(options: ModelOptions, progress: Progress) -> tuple[Decoder, Vision | None]:
    options = apply_saved(options)
    if options.model.lower().endswith(".rkllm"):
        from vlm_pipeline.models.rockchip.loading import load_rkllm

        return load_rkllm(options)
    files = locate(options, progress)
    decoder = GgufFile(files.decoder)
    family = open_family(files.mmproj, options, decoder) if files.mmproj else None
    vision = _load_vision(family, decoder, options, progress)
    return GgufEngine(decoder, options, progress), vision


def load_engine(options: ModelOptions, progress: Progress) -> GgufEngine:
    """The decoder alone."""
    return GgufEngine(GgufFile(locate(apply_saved(options), progress).decoder), options, progress)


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

        _refuse(set(options.changed(RockchipOptions)) - set(EXPORTED_ENCODER_OPTIONS), "an .rkllm model")
        return load_exported_vision(options, DecoderConfig.of(decoder).row_width, family)
    _refuse(set(options.changed(RockchipOptions)), "an .rkllm model or an .onnx or .rknn encoder")
    if family is None:
        _refuse({"precision", "encoder_provider", "encoder_threads"} & set(options.changed()), "a vision model")
        return None
    provider = choose_provider(options.encoder_provider or options.device)
    # GPUs lack the int8 graph's operators, and are fast without them.
    if provider != CPU and options.precision == "int8":
        raise InputError("The int8 encoder runs on the CPU only. Add --encoder-provider cpu, or drop --precision.")
    graph = compile_encoder(family, options.precision or ("int8" if provider == CPU else "fp32"), progress)
    return Vision(family, OnnxEncoder(graph, provider, options.encoder_threads or options.threads, family.feeds))


def _refuse(names: set[str], needed: str) -> None:
    if names:
        raise InputError(f"{flag(min(names))} only applies to {needed}. Drop it, or change the model.")
