"""The C types of librkllmrt.so on 64-bit Linux. They changed between releases under unchanged names."""

import ctypes
from ctypes import (
    CFUNCTYPE,
    POINTER,
    Structure,
    c_bool,
    c_char_p,
    c_float,
    c_int,
    c_int8,
    c_int32,
    c_size_t,
    c_uint8,
    c_uint32,
    c_uint64,
    c_void_p,
)
from dataclasses import dataclass
from enum import IntEnum
from typing import Any


class CallbackState(IntEnum):
    NORMAL = 0
    WAITING = 1
    FINISH = 2
    ERROR = 3


class InputType(IntEnum):
    PROMPT = 0
    TOKEN = 1
    EMBED = 2
    MULTIMODAL = 3


MODES = {"generate": 0, "hidden": 1, "logits": 2}
CARRY_ON, PAUSE = 0, 1  # what the result callback returns

Floats = POINTER(c_float)
Ints = POINTER(c_int32)


def _struct(name: str, /, **fields: Any) -> type[Structure]:
    return type(name, (Structure,), {"_fields_": list(fields.items())})


ExtendParam = _struct(
    "RKLLMExtendParam",
    base_domain_id=c_int32,
    embed_flash=c_int8,
    enabled_cpus_num=c_int8,
    enabled_cpus_mask=c_uint32,
    n_batch=c_uint8,
    use_cross_attn=c_int8,
    reserved=c_uint8 * 104,
)
LoraAdapter = _struct("RKLLMLoraAdapter", lora_adapter_path=c_char_p, lora_adapter_name=c_char_p, scale=c_float)
LoraParam = _struct("RKLLMLoraParam", lora_adapter_name=c_char_p)
PromptCacheParam = _struct("RKLLMPromptCacheParam", save_prompt_cache=c_int, prompt_cache_path=c_char_p)
EmbedInput = _struct("RKLLMEmbedInput", embed=Floats, n_tokens=c_size_t)
TokenInput = _struct("RKLLMTokenInput", input_ids=Ints, n_tokens=c_size_t)
CrossAttnParam = _struct(
    "RKLLMCrossAttnParam",
    encoder_k_cache=Floats,
    encoder_v_cache=Floats,
    encoder_mask=Floats,
    encoder_pos=Ints,
    num_tokens=c_int,
)
HiddenLayer = _struct("RKLLMResultLastHiddenLayer", hidden_states=Floats, embd_size=c_int, num_tokens=c_int)
Logits = _struct("RKLLMResultLogits", logits=Floats, vocab_size=c_int, num_tokens=c_int)
PerfStat = _struct(
    "RKLLMPerfStat",
    prefill_time_ms=c_float,
    prefill_tokens=c_int,
    generate_time_ms=c_float,
    generate_tokens=c_int,
    memory_usage_mb=c_float,
)
Result = _struct(
    "RKLLMResult", text=c_char_p, token_id=c_int32, last_hidden_layer=HiddenLayer, logits=Logits, perf=PerfStat
)

ResultCallback = CFUNCTYPE(c_int, POINTER(Result), c_void_p, c_int)
TokenizerCallback = CFUNCTYPE(c_int, c_void_p, c_void_p, c_int32, Ints, c_int32)
EmbedCallback = CFUNCTYPE(c_int, c_void_p, Ints, c_uint64, c_void_p, c_uint64)
Callbacks = _struct(
    "RKLLMCallback",
    result_callback=ResultCallback,
    result_userdata=c_void_p,
    tokenizer_callback=TokenizerCallback,
    tokenizer_userdata=c_void_p,
    embed_callback=EmbedCallback,
    embed_userdata=c_void_p,
)

_SAMPLING = {
    "top_p": c_float,
    "temperature": c_float,
    "repeat_penalty": c_float,
    "frequency_penalty": c_float,
    "presence_penalty": c_float,
    "mirostat": c_int32,
    "mirostat_tau": c_float,
    "mirostat_eta": c_float,
}
SamplingParam = _struct("RKLLMSamplingParam", top_k=c_int32, **_SAMPLING)


def _param(**tail: Any) -> type[Structure]:
    return _struct(
        "RKLLMParam",
        model_path=c_char_p,
        max_context_len=c_int32,
        max_new_tokens=c_int32,
        top_k=c_int32,
        n_keep=c_int32,
        **_SAMPLING,
        skip_special_token=c_bool,
        **tail,
        extend_param=ExtendParam,
    )


def _infer_param(**tail: Any) -> type[Structure]:
    head = {"mode": c_int, "lora_params": POINTER(LoraParam), "prompt_cache_params": POINTER(PromptCacheParam)}
    return _struct("RKLLMInferParam", **head, **tail)


def _input(**media: Any) -> type[Structure]:
    members = {
        "prompt_input": c_char_p,
        "embed_input": EmbedInput,
        "token_input": TokenInput,
        "multimodal_input": _struct("RKLLMMultiModalInput", prompt=c_char_p, **media),
    }
    union = type("Content", (ctypes.Union,), {"_fields_": list(members.items())})
    fields = [("role", c_char_p), ("enable_thinking", c_bool), ("input_type", c_int), ("content", union)]
    return type("RKLLMInput", (Structure,), {"_anonymous_": ("content",), "_fields_": fields})


def _markers(kind: str) -> dict[str, Any]:
    return {f"{kind}_{part}": c_char_p for part in ("start", "end", "content")}


_IMAGE_ROWS = {"image_embed": Floats, "n_image_tokens": c_size_t, "n_image": c_size_t}
_IMAGE_SIZE = {"image_width": c_size_t, "image_height": c_size_t}
_Image = _struct("Image", **_IMAGE_ROWS, **_markers("image"), **_IMAGE_SIZE)
_Video = _struct(
    "Video",
    video_embed=Floats,
    n_frame_tokens=c_size_t,
    n_frame_per_video=c_size_t,
    n_video=c_size_t,
    **_markers("video"),
    frame_width=c_size_t,
    frame_height=c_size_t,
)
_Audio = _struct("Audio", audio_embed=Floats, n_audio_tokens=c_size_t, n_audio=c_size_t, **_markers("audio"))


@dataclass(frozen=True)
class Layout:
    """The types that differ between releases."""

    param: type[Structure]
    input: type[Structure]
    infer_param: type[Structure]
    per_run: bool  # sampling, token limit and markers can be given for each run, not only at init


_LAYOUT_1_2 = Layout(
    _param(is_async=c_bool, img_start=c_char_p, img_end=c_char_p, img_content=c_char_p),
    _input(**_IMAGE_ROWS, **_IMAGE_SIZE),
    _infer_param(keep_history=c_int),
    per_run=False,
)


def _layout_1_3(**media: Any) -> Layout:
    return Layout(
        _param(ignore_eos_token=c_bool, is_async=c_bool),
        _input(image=_Image, video=_Video, **media),
        _infer_param(sampling_params=POINTER(SamplingParam), keep_history=c_int, max_new_tokens=c_int32),
        per_run=True,
    )


LAYOUTS = {
    "1.2.1": _LAYOUT_1_2,
    "1.2.2": _LAYOUT_1_2,
    "1.2.3": _LAYOUT_1_2,
    "1.3.0": _layout_1_3(),
    "1.3.1": _layout_1_3(audio=_Audio),  # from third-party bindings; Rockchip's header was not seen
}


def declare_functions(library: ctypes.CDLL, layout: Layout) -> None:
    """Give every function its prototype. Raises AttributeError for one that the library lacks."""
    run = [POINTER(layout.input), POINTER(layout.infer_param), c_void_p]
    after_handle: dict[str, list[Any]] = {
        "run": run,
        "run_async": run,
        "abort": [],
        "destroy": [],
        "is_running": [],
        "load_lora": [POINTER(LoraAdapter)],
        "load_prompt_cache": [c_char_p],
        "release_prompt_cache": [],
        "clear_kv_cache": [c_int, Ints, Ints],
        "get_kv_cache_size": [Ints],
        "set_chat_template": [c_char_p] * 3,
        "set_function_tools": [c_char_p] * 3,
        "set_cross_attn_params": [POINTER(CrossAttnParam)],
    }
    for name, arguments in after_handle.items():
        getattr(library, f"rkllm_{name}").argtypes = [c_void_p, *arguments]
    callback = POINTER(Callbacks) if layout.per_run else ResultCallback
    library.rkllm_init.argtypes = [POINTER(c_void_p), POINTER(layout.param), callback]
    library.rkllm_createDefaultParam.argtypes = []
    library.rkllm_createDefaultParam.restype = layout.param
