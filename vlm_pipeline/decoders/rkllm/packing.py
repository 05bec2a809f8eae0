"""Plain values to C structs. ctypes zeroes each struct, and keeps alive whatever is assigned to it."""

import ctypes
import os
from ctypes import Structure, pointer
from dataclasses import asdict, astuple, fields
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from vlm_pipeline.decoders.rkllm import abi
from vlm_pipeline.decoders.rkllm.abi import InputType, Layout
from vlm_pipeline.decoders.rkllm.values import (
    Images,
    Input,
    Markers,
    Multimodal,
    RunOptions,
    Sampling,
    Settings,
    Videos,
)
from vlm_pipeline.errors import InputError
from vlm_pipeline.runtime.board import detect_chip

MAX_TOKEN_ID = 2**31 - 1
MAX_BATCH = 255
_FAST_CPUS = 4
_FROM_INIT = ("max_context_len", "max_new_tokens", "n_keep", "skip_special_token", "is_async")


def c_text(text: str) -> bytes:
    if "\0" in text:
        raise InputError("The RKLLM runtime would cut this text off at its NUL character. Remove it.")
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise InputError("The text is not valid Unicode. Save or type it as UTF-8.") from error


def floats(array: ArrayLike) -> Any:
    return _lend(np.ascontiguousarray(array, np.float32), ctypes.c_float)


def ints(array: ArrayLike) -> Any:
    return _lend(np.ascontiguousarray(array, np.int32), ctypes.c_int32)


def _lend(array: NDArray[Any], kind: Any) -> Any:
    """A C array over the same memory. A struct keeps that alive, which it does not do for `data_as`."""
    view = (kind * array.size).from_address(array.ctypes.data)
    view.owner = array
    return view


def pack_settings(param: Any, model: str | os.PathLike[str], settings: Settings, layout: Layout) -> None:
    """Write over the library's default parameters."""
    if not 1 <= settings.n_batch <= MAX_BATCH:
        raise InputError(f"n_batch cannot be {settings.n_batch}. Give a number from 1 to {MAX_BATCH}.")
    param.model_path = os.fsencode(model)
    _assign(param, {name: getattr(settings, name) for name in _FROM_INIT} | asdict(settings.sampling))
    if layout.per_run:
        param.ignore_eos_token = settings.ignore_eos_token
    elif settings.ignore_eos_token:
        raise _needs_newer("ignore_eos_token")
    else:
        _assign(param, _markers("img", settings.image_markers))
    chip = detect_chip()
    mask, domain = settings.cpu_mask, settings.base_domain_id
    if mask is None:
        mask = last_cpus(_FAST_CPUS, chip.cpus if chip else _FAST_CPUS)
    if domain is None:
        domain = chip.base_domain_id if chip else 0
    param.extend_param = abi.ExtendParam(
        domain, settings.embed_flash, mask.bit_count(), mask, settings.n_batch, settings.use_cross_attn
    )


def last_cpus(count: int, total: int) -> int:
    return (1 << total) - (1 << (total - count))


def unpack_settings(param: Any) -> Settings:
    extend = param.extend_param
    return Settings(
        **{name: getattr(param, name) for name in _FROM_INIT},
        sampling=Sampling(**{each.name: getattr(param, each.name) for each in fields(Sampling)}),
        ignore_eos_token=getattr(param, "ignore_eos_token", False),
        base_domain_id=extend.base_domain_id,
        cpu_mask=extend.enabled_cpus_mask,
        embed_flash=bool(extend.embed_flash),
        n_batch=extend.n_batch,
        use_cross_attn=bool(extend.use_cross_attn),
    )


def pack_options(options: RunOptions, layout: Layout) -> Structure:
    if options.mode not in abi.MODES:
        raise InputError(f"The mode cannot be {options.mode!r}. Use one of: {', '.join(abi.MODES)}.")
    packed = layout.infer_param(mode=abi.MODES[options.mode], keep_history=options.keep_history)
    if options.lora is not None:
        packed.lora_params = pointer(abi.LoraParam(c_text(options.lora)))
    if options.save_prompt_cache is not None:
        packed.prompt_cache_params = pointer(abi.PromptCacheParam(1, os.fsencode(options.save_prompt_cache)))
    if not layout.per_run and (options.sampling or options.max_new_tokens):
        raise _needs_newer("Sampling or a token limit for one run")
    if options.sampling:
        packed.sampling_params = pointer(abi.SamplingParam(**asdict(options.sampling)))
    if options.max_new_tokens:
        packed.max_new_tokens = options.max_new_tokens
    return packed


def pack_inputs(inputs: list[Input], options: RunOptions, settings: Settings, layout: Layout) -> Any:
    if len(inputs) != settings.n_batch:
        raise InputError(f"A run takes n_batch = {settings.n_batch} inputs, not {len(inputs)}. Give as many.")
    # The spare element is zeroes for a later 1.3 release, whose input may have grown again.
    packed = (layout.input * (len(inputs) + 1))()
    for slot, given in zip(packed, inputs, strict=False):
        slot.role, slot.enable_thinking = c_text(options.role), options.enable_thinking
        if isinstance(given, str):
            slot.input_type, slot.prompt_input = InputType.PROMPT, c_text(given)
        elif isinstance(given, Multimodal):
            slot.input_type = InputType.MULTIMODAL
            _pack_multimodal(slot.multimodal_input, given, settings, layout)
        elif (array := np.asarray(given)).ndim == 1:
            slot.input_type, slot.token_input = InputType.TOKEN, _tokens(array)
        else:
            rows = _checked(array[0] if array.ndim == 3 and len(array) == 1 else array, "T, H", settings)
            slot.input_type, slot.embed_input = InputType.EMBED, abi.EmbedInput(floats(rows), len(rows))
    return packed


def _tokens(ids: NDArray[Any]) -> Structure:
    if ids.dtype.kind not in "iu" or not ids.size or ids.min() < 0 or ids.max() > MAX_TOKEN_ID:
        raise InputError(f"These are not token ids. Give one or more whole numbers from 0 to {MAX_TOKEN_ID}.")
    return abi.TokenInput(ints(ids), len(ids))


def _pack_multimodal(packed: Any, given: Multimodal, settings: Settings, layout: Layout) -> None:
    packed.prompt = c_text(given.prompt)
    if given.videos and not layout.per_run:
        raise _needs_newer("Video input")
    if given.images:
        values = _image_fields(given.images, settings)
        if layout.per_run:
            _assign(packed.image, values | _markers("image", settings.image_markers))
        else:
            _assign(packed, values)
    if given.videos:
        _assign(packed.video, _video_fields(given.videos, settings))
    for tag, media in (("<image>", given.images), ("<video>", given.videos)):
        wanted, count = given.prompt.count(tag), len(media.embeddings) if media else 0
        if wanted != count:
            raise InputError(f"The prompt has {wanted} of {tag} but {count} were given. Write one for each.")


def _image_fields(images: Images, settings: Settings) -> dict[str, Any]:
    if not settings.image_markers.content:
        raise InputError("Images need the model's markers. Give image_markers in the settings.")
    rows = _checked(images.embeddings, "images, tokens, width", settings)
    names = ("image_embed", "n_image", "n_image_tokens", "image_height", "image_width")
    return dict(zip(names, (floats(rows), *rows.shape[:-1], *images.size), strict=True))


def _video_fields(videos: Videos, settings: Settings) -> dict[str, Any]:
    rows = _checked(videos.embeddings, "videos, frames, tokens, width", settings)
    names = ("video_embed", "n_video", "n_frame_per_video", "n_frame_tokens", "frame_height", "frame_width")
    values = dict(zip(names, (floats(rows), *rows.shape[:-1], *videos.size), strict=True))
    return values | _markers("video", videos.markers)


def _checked(rows: NDArray[Any], axes: str, settings: Settings) -> NDArray[Any]:
    if rows.ndim != len(axes.split(",")) or not rows.size or rows.dtype.kind != "f":
        raise InputError(f"Embeddings cannot be {rows.dtype} of shape {rows.shape}. Give floats of ({axes}).")
    if settings.row_width not in (None, rows.shape[-1]):
        raise InputError(
            f"The embeddings are {rows.shape[-1]} wide but the model takes {settings.row_width}. "
            "Use embeddings made for this model."
        )
    return rows


def _markers(prefix: str, markers: Markers) -> dict[str, Any]:
    names = (f"{prefix}_{each.name}" for each in fields(Markers))
    return dict(zip(names, map(c_text, astuple(markers)), strict=True))


def _assign(struct: ctypes.Structure, values: dict[str, Any]) -> None:
    for name, value in values.items():
        setattr(struct, name, value)


def _needs_newer(feature: str) -> InputError:
    return InputError(f"{feature} needs RKLLM runtime 1.3.0 or later. Upgrade the library, or leave it out.")
