"""From a model's name to its decoder and encoder."""

from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path

from vlm_pipeline.decoders.base import Decoder
from vlm_pipeline.decoders.gguf.config import DecoderConfig
from vlm_pipeline.decoders.gguf.engine import GgufEngine
from vlm_pipeline.decoders.gguf.graph.architectures import architecture_of
from vlm_pipeline.decoders.gguf.graph.compiler import compile_decoder
from vlm_pipeline.encoders.base import Encoder
from vlm_pipeline.encoders.cpu_fallback import CpuFallback
from vlm_pipeline.encoders.onnx_encoder import OnnxEncoder
from vlm_pipeline.encoders.vision import Vision
from vlm_pipeline.encoders.vision_tower.compiler import (
    compare_with_cpu,
    compile_encoder,
    compile_for_gpu,
    encoder_operators,
    write_portable,
)
from vlm_pipeline.errors import ContextOverflowError, InputError, ModelError
from vlm_pipeline.gguf_format.reader import GgufFile
from vlm_pipeline.models import text_tower
from vlm_pipeline.models.families import family_of
from vlm_pipeline.models.families.base import Family
from vlm_pipeline.models.pairing import check_pair, mmproj_beside
from vlm_pipeline.models.resolver import display_name, resolve
from vlm_pipeline.models.self_check import Verdict, ask_samples, check_once
from vlm_pipeline.models.store import checkpoints
from vlm_pipeline.models.store.combinations import apply_saved
from vlm_pipeline.models.store.manifest import DECODER, MANIFEST, MMPROJ, Manifest
from vlm_pipeline.models.templates import correct_template
from vlm_pipeline.options.model import ENCODER_OPTIONS, EXPORTED_SUFFIXES, SEARCH_MODEL, ModelOptions, Precision
from vlm_pipeline.runtime.devices import CPU
from vlm_pipeline.runtime.gpu import GPUS, start_provider
from vlm_pipeline.runtime.progress import Progress, silent
from vlm_pipeline.storage.cache import CHECKSUMS, derived_root, discard_damaged


class SearchModelError(ModelError):
    """A search model was named where answers are needed."""


def load_parts(options: ModelOptions, progress: Progress) -> tuple[Decoder, Vision | None]:
    options = apply_saved(options)
    if resolve(options.model).kind == "rkllm":
        from vlm_pipeline.models.rockchip.loading import load_rkllm

        return load_rkllm(options)
    return _load_gguf(locate(options, progress), options, progress)[:2]


def load_towers(options: ModelOptions, progress: Progress) -> tuple[text_tower.TextTower, Vision]:
    """Load the two halves of a search model."""
    options = apply_saved(options)
    files = None if resolve(options.model).kind == "rkllm" else locate(options, progress)
    if files is None or not _is_search_model(GgufFile(files.decoder)) or files.mmproj is None:
        raise ModelError(
            f"{display_name(options.model)} is not a search model. Use {SEARCH_MODEL}, or another SigLIP2 checkpoint."
        )
    _refuse(options.changed().keys() - {"model", "threads", "device", *ENCODER_OPTIONS}, "a model that writes answers")
    file = GgufFile(files.decoder)
    vision = _load_vision(open_family(files.mmproj, options), file, None, options, progress)
    assert vision is not None
    return text_tower.TextTower(file, options.threads), vision


def stored_files(options: ModelOptions) -> list[Path]:
    """Return a model's weights on disk, the decoder first, or none if they are not there yet. Nothing is downloaded."""
    with suppress(ModelError, OSError):
        options = apply_saved(options)
        source = resolve(options.model)
        if source.kind in ("gguf", "rkllm"):
            beside = mmproj_beside(source.path) if source.kind == "gguf" and not options.vision_encoder else None
            decoder, encoder = source.path, beside
        else:
            copies = [folder for quant, folder in source.copies().items() if options.quant in (None, quant)]
            folder = source.path if source.kind == "converted" else next(filter(Path.is_dir, copies), source.path)
            decoder, encoder = folder / DECODER, folder / MMPROJ
        if decoder.exists():
            return [file for file in (decoder, options.vision_encoder or encoder) if file and file.exists()]
    return []


def load_engine(options: ModelOptions, progress: Progress) -> GgufEngine:
    """The decoder alone."""
    return GgufEngine(open_decoder(locate(apply_saved(options), progress).decoder), options, progress)


def prepare_model(options: ModelOptions, progress: Progress) -> tuple[Path, Verdict | None]:
    """Do all the slow work of a first use. Gives the folder that holds the model, and how its answers were judged."""
    options = apply_saved(options)
    files = locate(options, progress, mend=True)
    discard_damaged(derived_root(files.decoder))
    if files.mmproj is None:
        compile_decoder(GgufFile(files.decoder), progress=progress)
        return files.decoder.parent, None
    if _is_search_model(GgufFile(files.decoder)):
        tower, towers_vision = load_towers(options, progress)
        tower.compile()
        towers_vision.encoder.close()
        return files.decoder.parent, None
    engine, vision, verdict = _load_gguf(files, options, progress)
    engine.close()
    if vision:
        vision.encoder.close()
    return files.decoder.parent, verdict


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


def _is_search_model(decoder: GgufFile) -> bool:
    return decoder.metadata.get("general.architecture") == text_tower.ARCHITECTURE


def _load_gguf(
    files: "ModelFiles", options: ModelOptions, progress: Progress
) -> tuple[Decoder, Vision | None, Verdict | None]:
    decoder = open_decoder(files.decoder)
    if _is_search_model(decoder):
        raise SearchModelError(
            "This is a search model, which writes no answers. Use it with `vlm index`, or change [[model]]."
        )
    family = open_family(files.mmproj, options, decoder) if files.mmproj else None
    with ExitStack() as on_failure:
        # Opened when first needed, so that a bad option of the encoder's is refused before the decoder is compiled.
        engine = cache(lambda: on_failure.enter_context(closing(GgufEngine(decoder, options, progress))))
        vision, verdict = _load_vision(family, decoder, engine, options, progress), None
        if vision and files.is_stored and not (options.vision_encoder or options.lora):
            with suppress(ContextOverflowError):  # then a load with more context checks it
                providers = engine().runner.provider, vision.encoder.provider
                verdict = check_once(decoder, providers, lambda: ask_samples(engine(), vision, progress), options.model)
        if vision and engine().writes_doctags:  # it skips lines at less detail than it was trained on
            vision.auto_detail = "high"
        loaded = engine(), vision, verdict
        on_failure.pop_all()
        return loaded


def _load_vision(
    family: Family | None,
    decoder: GgufFile,
    engine: Callable[[], GgufEngine] | None,
    options: ModelOptions,
    progress: Progress,
) -> Vision | None:
    if options.vision_encoder and options.vision_encoder.suffix.lower() in EXPORTED_SUFFIXES:
        from vlm_pipeline.models.rockchip.encoders import EXPORTED_ENCODER_OPTIONS, load_exported_vision

        _refuse(set(options.rockchip.changed()) - set(EXPORTED_ENCODER_OPTIONS), "an .rkllm model")
        return load_exported_vision(options, DecoderConfig.of(decoder).row_width, family)
    _refuse(set(options.rockchip.changed()), "an .rkllm model or an .onnx or .rknn encoder")
    if family is None:
        _refuse(options.changed().keys() & ENCODER_OPTIONS, "a vision model")
        return None
    # Granite-Docling has SmolVLM's encoder, but fails its self-check with merged patches.
    if options.merge_blank and (not family.can_merge or (engine and engine().writes_doctags)):
        _refuse({"merge_blank"}, "SmolVLM")
    family.merges_blank = options.merge_blank
    device = options.encoder_provider or options.device
    provider = CPU if device == "auto" and options.precision == "int8" else start_provider(device)
    # GPUs lack the int8 graph's operators, and are fast without them.
    if provider != CPU and options.precision == "int8":
        raise InputError("The int8 encoder runs on the CPU only. Add [[encoder_provider=cpu]], or drop [[precision]].")
    if provider not in GPUS and options.precision == "fp16":
        raise InputError("The fp16 encoder needs a GPU, and none is in use. Set [[device]], or drop [[precision]].")
    threads = options.encoder_threads or options.threads
    if provider not in GPUS:
        return Vision(family, _open_encoder(family, options, provider, threads, engine, progress))

    def on_gpu() -> Encoder:
        graph = compile_for_gpu(family, options.precision or "fp16", provider, progress)
        encoder = OnnxEncoder(graph, provider, threads, family.feeds)
        if device == "auto":
            with ExitStack() as on_failure:
                on_failure.callback(encoder.close)
                compare_with_cpu(family, encoder, graph, progress)
                on_failure.pop_all()
        return encoder

    on_cpu = partial(_open_encoder, family, options, CPU, threads, engine, silent)
    return Vision(family, CpuFallback(on_gpu, on_cpu, was_asked_for=device != "auto"))


def _open_encoder(
    family: Family,
    options: ModelOptions,
    provider: str,
    threads: int | None,
    engine: Callable[[], GgufEngine] | None,
    progress: Progress,
) -> Encoder:
    """On any provider but a GPU's."""
    precision: Precision = "int8" if provider == CPU and options.precision in (None, "int8") else "fp32"

    def encoder_of(graph: Path) -> Encoder:
        return OnnxEncoder(graph, provider, threads, family.feeds, encoder_operators(family, precision))

    def answers_well(graph: Path) -> bool:
        with closing(encoder_of(graph)) as encoder, suppress(ContextOverflowError):
            return engine is not None and not ask_samples(engine(), Vision(family, encoder), progress).misses
        return False

    return encoder_of(compile_encoder(family, precision, progress, answers_well))


def _refuse(names: set[str], needed: str) -> None:
    if names:
        raise InputError(f"[[{min(names)}]] only applies to {needed}. Drop it, or change the model.")


@dataclass(frozen=True)
class ModelFiles:
    decoder: Path
    known_mmproj: Path | None = None
    look_beside: bool = False

    @property
    def is_stored(self) -> bool:
        return self.decoder.with_name(MANIFEST).exists()

    @cached_property
    def mmproj(self) -> Path | None:
        """Looked for only when asked, so that doubt about it does not stop work on the decoder alone."""
        return mmproj_beside(self.decoder) if self.look_beside else self.known_mmproj


def locate(options: ModelOptions, progress: Progress, *, mend: bool = False) -> ModelFiles:
    files = _own_files(options, progress, mend)
    encoder = options.vision_encoder
    if encoder and encoder.suffix.lower() not in EXPORTED_SUFFIXES:
        _check_if_stored(encoder, progress, mend)
        return ModelFiles(files.decoder, encoder)
    # An exported encoder with its --family needs no mmproj.
    return ModelFiles(files.decoder) if encoder and options.rockchip.family and files.look_beside else files


def _own_files(options: ModelOptions, progress: Progress, mend: bool) -> ModelFiles:
    source = resolve(options.model)
    if options.quant and source.kind not in ("checkpoint", "hub_checkpoint"):
        raise InputError(f"[[quant]] applies when a checkpoint is converted, and {options.model} already is. Drop it.")
    if source.kind == "converted":
        checkpoints.check(source.path, progress, mend=mend)
        return _converted(source.path)
    if source.kind in ("gguf", "rkllm"):
        _check_if_stored(source.path, progress, mend)
        return ModelFiles(source.path, look_beside=True)
    return _converted(checkpoints.fetch(source, options.quant, progress, mend=mend))


def _check_if_stored(file: Path, progress: Progress, mend: bool) -> None:
    if file.name in (DECODER, MMPROJ) and file.with_name(CHECKSUMS).exists():
        checkpoints.check(file.parent, progress, mend=mend)


def _converted(folder: Path) -> ModelFiles:
    return ModelFiles(folder / DECODER, folder / MMPROJ if MMPROJ in Manifest.read(folder).files else None)
