"""Remembers how far a model's results on a GPU are from the CPU's, for each device and driver."""

import json
from collections.abc import Callable
from pathlib import Path

import onnxruntime as ort

from vlm_pipeline import __version__
from vlm_pipeline.errors import VlmError
from vlm_pipeline.runtime.devices import device_identity
from vlm_pipeline.storage.cache import derived, derived_root, digest

VERSION = 1  # raise when a probe changes
RECORD = "probe.json"


def require_match(
    source: Path, part: str, provider: str, variant: object, measure: Callable[[], float], limit: float
) -> None:
    """Raise unless the relative error that `measure` gives for this part of the model in `source` is within `limit`.

    It is measured once for each device, driver and `variant`. An exception is not remembered, since it may pass.
    """

    def build(folder: Path) -> None:
        (folder / RECORD).write_text(json.dumps({"device": identity, "error": measure()}), encoding="utf-8")

    identity = device_identity(provider)
    if identity is None:
        error = measure()
    else:
        key = digest(VERSION, __version__, ort.__version__, variant)
        folder = derived(derived_root(source) / f"probe-{part}-{digest(identity)}", key, build)
        error = json.loads((folder / RECORD).read_bytes())["error"]
    if not error <= limit:
        raise VlmError(
            f"The {part}'s results on the GPU differ from the CPU's by {error:.0%}. "
            "Update the GPU's driver, or use [[device=cpu]]."
        )
