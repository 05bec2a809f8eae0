"""Answer questions about images, on your own machine. Only the names in `__all__` are public."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from vlm_pipeline.answers import Answer, Chunk
from vlm_pipeline.errors import ContextOverflowError, ImageError, InputError, ModelError, VlmError, WrongDocumentError

if TYPE_CHECKING:
    from vlm_pipeline.api import Model, load
    from vlm_pipeline.images.readers.video import read_video
    from vlm_pipeline.images.reading import read_image
    from vlm_pipeline.index import Index
    from vlm_pipeline.tasks.extract.extraction import Extraction

# Otherwise ONNX Runtime reports its start to Microsoft, before any call can tell it not to.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__version__ = "0.1.0"
__all__ = [
    "Answer",
    "Chunk",
    "ContextOverflowError",
    "Extraction",
    "ImageError",
    "Index",
    "InputError",
    "Model",
    "ModelError",
    "VlmError",
    "WrongDocumentError",
    "load",
    "read_image",
    "read_video",
]

# Imported on first use, so that the command line starts without numpy or ONNX Runtime.
_LAZY = {
    "Extraction": "tasks.extract.extraction",
    "Index": "index",
    "Model": "api",
    "load": "api",
    "read_image": "images.reading",
    "read_video": "images.readers.video",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
