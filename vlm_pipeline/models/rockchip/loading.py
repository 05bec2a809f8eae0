"""Loads an .rkllm model and its encoder."""

from dataclasses import asdict
from pathlib import Path

from vlm_pipeline.decoders.base import Decoder
from vlm_pipeline.decoders.rkllm.decoder import RkllmDecoder
from vlm_pipeline.decoders.rkllm.library import Library
from vlm_pipeline.decoders.rkllm.packing import last_cpus
from vlm_pipeline.decoders.rkllm.profile import Profile
from vlm_pipeline.decoders.rkllm.values import Markers, Settings
from vlm_pipeline.decoders.rkllm.worker import Setup
from vlm_pipeline.encoders.vision import Vision
from vlm_pipeline.errors import InputError, ModelError
from vlm_pipeline.models.resolver import resolve
from vlm_pipeline.models.rockchip.encoders import EXPORTED_FAMILIES, check_encoder_options, load_exported_vision
from vlm_pipeline.options.generation import GenerationOptions
from vlm_pipeline.options.model import ENCODER_OPTIONS, ModelOptions
from vlm_pipeline.options.rockchip import MAX_CPU_MASK
from vlm_pipeline.runtime.board import detect_chip

DEFAULT_CONTEXT = 4096
MAX_CONTEXT = 16384  # the most that Rockchip's converter allows

_CANNOT_APPLY = {
    "quant": "its weights were quantised when it was converted",
    "device": "it runs on the NPU; [[encoder_provider]] places an .onnx encoder",
    "gpu_layers": "it runs on the NPU",
    "gpu_memory": "it runs on the NPU",
}
_NEED_AN_ENCODER = (*ENCODER_OPTIONS, "encoder_input_shape", "img_start_token", "img_end_token", "img_content_token")


def load_rkllm(options: ModelOptions) -> tuple[Decoder, Vision | None]:
    setup, profile = plan_rkllm(options)
    decoder = RkllmDecoder(setup, profile, options.rockchip.role, options.rockchip.keep_history)
    try:
        if decoder.context_length < (options.max_context_len or 0):
            raise ModelError(
                f"{setup.model.name} was converted for {decoder.context_length} tokens at most. "
                "Lower [[max_context_len]]."
            )
        # After the language model, as in Rockchip's demo: the two share the NPU's address space.
        return decoder, load_exported_vision(options, None) if options.vision_encoder else None
    except BaseException:
        decoder.close()
        raise


def plan_rkllm(options: ModelOptions) -> tuple[Setup, Profile]:
    """Make every check that needs no slow load."""
    _refuse_unusable(options)
    model = resolve(options.model).path
    for path in (model, options.lora):
        if path and not path.is_file():
            raise ModelError(f"{path} does not exist. Check the path.")
    profile = _profile(options, model)
    context = options.max_context_len or DEFAULT_CONTEXT
    settings = Settings(
        max_context_len=context,
        # Before 1.3.0 a request for more than this takes a second load, so leave room, as the demo does.
        max_new_tokens=min(context, max(GenerationOptions.max_new_tokens, context // 2)),
        n_keep=options.rockchip.n_keep,
        image_markers=profile.markers,
        base_domain_id=options.rockchip.base_domain_id,
        cpu_mask=_cpu_mask(options),
        embed_flash=options.rockchip.embed_flash,
    )
    library = Library.find(options.rockchip.lib, options.rockchip.rkllm_version)
    lora = options.lora.absolute() if options.lora else None
    return Setup(library=library, model=model, settings=settings, lora=lora, lora_scale=options.lora_scale), profile


def _refuse_unusable(options: ModelOptions) -> None:
    for name in options.changed():
        if name in _CANNOT_APPLY:
            raise InputError(f"[[{name}]] cannot apply to an .rkllm model: {_CANNOT_APPLY[name]}. Leave it out.")
        if name in _NEED_AN_ENCODER and options.vision_encoder is None:
            raise InputError(f"[[{name}]] applies to images. Add [[vision_encoder]], or leave it out.")
        if name == "lora_scale" and options.lora is None:
            raise InputError("[[lora_scale]] applies to an adapter. Add [[lora]], or leave it out.")
    if options.batch_size not in (None, 1):
        raise InputError("[[batch_size]] cannot apply to an .rkllm model: requests take turns. Leave it out.")
    if (options.max_context_len or 0) > MAX_CONTEXT:
        raise InputError(f"An .rkllm model holds {MAX_CONTEXT} tokens at most. Lower [[max_context_len]].")
    if options.rockchip.n_keep >= (options.max_context_len or DEFAULT_CONTEXT):
        raise InputError("[[n_keep]] must be less than the context. Lower it, or raise [[max_context_len]].")
    if options.vision_encoder:
        check_encoder_options(options)
        if options.rockchip.family is None:
            raise InputError(f"An .rkllm model with an encoder needs [[family]]: {', '.join(EXPORTED_FAMILIES)}.")


def _profile(options: ModelOptions, model: Path) -> Profile:
    stated = (options.rockchip.embedding_width,) if options.rockchip.embedding_width else ()
    if options.rockchip.family is None:
        return Profile(widths=stated)
    family = EXPORTED_FAMILIES[options.rockchip.family]
    markers = {
        part: default if (given := getattr(options.rockchip, f"img_{part}_token")) is None else given
        for part, default in asdict(family.markers).items()
    }
    return Profile(
        markers=Markers(**markers),
        template=family.template,
        widths=stated or family.widths_of(model),
        outputs=family.outputs,
        one_image_before_1_3=family.one_image_before_1_3,
    )


def _cpu_mask(options: ModelOptions) -> int | None:
    if options.rockchip.cpu_mask is None and options.threads is None:
        return None
    chip = detect_chip()
    least, cpus = (chip.npu_cores, chip.cpus) if chip else (1, MAX_CPU_MASK.bit_length())
    mask = (
        int(options.rockchip.cpu_mask, 0)
        if options.rockchip.cpu_mask
        else last_cpus(min(options.threads or 0, cpus), cpus)
    )
    if mask.bit_count() < least or mask >> cpus or options.threads not in (None, mask.bit_count()):
        raise InputError(
            f"The RKLLM runtime takes {least} to {cpus} of this chip's CPUs. "
            "Give such a [[threads]] or [[cpu_mask]], and the same count if you give both."
        )
    return mask
