"""A typed binding for Rockchip's librkllmrt.so. Only the names in `__all__` are public.

Setting up: `Library.find(path, version)`, `Settings`, `Sampling` and `default_settings()`.
Input: text, token ids, (T, H) embeddings, or `Multimodal` with `Images` or `Videos` and their `Markers`.
`RunOptions` chooses the mode, role, thinking, history and adapter, and may save a prompt cache.

The methods of `Runtime`:
    Blocking: `run` gives a `Result`, and `forward_embed` gives hidden states.
    Streaming: `start`, or with `n_batch` `start_batch`, gives a `Run` to iterate over, wait for, pause or abort.
    State: `is_running`, `abort`, `kv_cache_sizes`, `clear_kv_cache` and `clear_kv_range`.
    Loading: `load_lora`, `load_prompt_cache` and `release_prompt_cache`.
    Prompts: `set_chat_template`, `set_function_tools` and `set_cross_attention`.

`Settings.row_width` refuses embeddings of other widths. Contiguous float32 arrays are not copied, so leave them
unchanged during a run.
"""

from vlm_pipeline.decoders.rkllm.library import Library
from vlm_pipeline.decoders.rkllm.run import NativeRun as Run
from vlm_pipeline.decoders.rkllm.runtime import Runtime, default_settings
from vlm_pipeline.decoders.rkllm.values import (
    Images,
    Markers,
    Multimodal,
    Result,
    RunOptions,
    Sampling,
    Settings,
    Videos,
)

__all__ = [
    "Images",
    "Library",
    "Markers",
    "Multimodal",
    "Result",
    "Run",
    "RunOptions",
    "Runtime",
    "Sampling",
    "Settings",
    "Videos",
    "default_settings",
]
