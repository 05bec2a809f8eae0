"""A typed binding for Rockchip's librkllmrt.so. Only the names in `__all__` are public."""

from vlm_pipeline.decoders.rkllm.library import Library
from vlm_pipeline.decoders.rkllm.run import NativeRun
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
    "NativeRun",
    "Result",
    "RunOptions",
    "Runtime",
    "Sampling",
    "Settings",
    "Videos",
    "default_settings",
]
