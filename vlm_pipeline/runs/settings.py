"""The settings that decide a run's results, and whether they have changed."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from vlm_pipeline.errors import ModelError
from vlm_pipeline.models.loading import locate
from vlm_pipeline.models.resolver import resolve
from vlm_pipeline.models.store.combinations import apply_saved
from vlm_pipeline.models.store.manifest import Manifest
from vlm_pipeline.options.model import PLACEMENT, ModelOptions
from vlm_pipeline.runtime.devices import CPU
from vlm_pipeline.runtime.gpu import start_provider
from vlm_pipeline.runtime.progress import Progress
from vlm_pipeline.storage.fingerprints import sampled_digest
from vlm_pipeline.storage.text import as_typed
from vlm_pipeline.tasks.base import Row, Task

# These change where and how fast a model runs, so a run may be resumed with others.
_PLACEMENT = {*PLACEMENT, "lib", "rkllm_version", "cpu_mask", "base_domain_id", "embed_flash"}
_MAX_QUOTED_CHARACTERS = 80


class RunSettings(NamedTuple):
    """JSON values, by the name of their option."""

    values: Row
    chosen: list[str]  # The names that were not left at their defaults.
    presentation: Row  # The options that are applied at export, and so decide no result.

    @classmethod
    def of(cls, values: Row, chosen: Collection[str], presentation: Row | None = None) -> "RunSettings":
        record = [values, sorted(values.keys() & chosen), presentation or {}]
        return cls(*json.loads(json.dumps(record, default=str)))

    def with_task(self, task: Task) -> "RunSettings":
        """Add a task's settings to these, which are its model's."""
        values = {"command": task.command} | task.settings()
        defaults = {name for group in task.option_groups() for name in group.as_keywords() - group.changed().keys()}
        presentation = {name: values.pop(name) for name in task.presentation}
        return self.of(values | self.values, [*(values.keys() - defaults), *self.chosen], presentation)

    def difference(self, now: "RunSettings") -> str | None:
        """Name the first option that changed. One that both runs left at its default has not, whatever that is now."""
        names = {*self.chosen, *now.chosen} & now.values.keys()
        for name in sorted(names, key=lambda name: (name != "command", name != "model", name)):
            before, after = self.values.get(name), now.values[name]
            if _canonical(before) != _canonical(after):
                option = "the command" if name == "command" else f"[[{name}]]"
                return f"{option} {_quoted(before)}, and it is now {_quoted(after)}"
        return None


def named_model_settings(options: ModelOptions) -> RunSettings:
    """Describe a model by its options alone, which needs none of its files."""
    values = {name: value for name, value in options.as_keywords().items() if name not in _PLACEMENT}
    return RunSettings.of(values, options.changed())


def model_settings(options: ModelOptions, progress: Progress) -> RunSettings:
    """Describe a model by what it is, however it was spelled. A first use downloads it, but it is not loaded."""
    options = apply_saved(options)
    source = resolve(options.model)
    identity: Row = {}
    if source.kind == "rkllm":
        decoder, encoder = source.path, options.vision_encoder
    else:
        files = locate(options, progress)
        decoder, encoder = files.decoder, options.vision_encoder or files.mmproj
        identity["precision"] = _precision(options)
    identity |= {"model": _sample(decoder), "vision_encoder": _sample(encoder), "lora": _sample(options.lora)}
    if source.kind not in ("rkllm", "gguf"):
        manifest = Manifest.read(decoder.parent)
        identity |= {"model": f"{manifest.source}@{manifest.revision[:12]}", "quant": manifest.quant}
        if options.vision_encoder is None:
            identity["vision_encoder"] = None
    named = named_model_settings(options)
    return RunSettings.of(named.values | identity, [*named.chosen, *identity])


def _precision(options: ModelOptions) -> str:
    """Count fp16 as fp32, so that a run can go on in either."""
    if options.precision:
        return "int8" if options.precision == "int8" else "fp32"
    device = options.encoder_provider or options.device
    return "int8" if (start_provider(device) if device == "auto" else device) in ("cpu", CPU) else "fp32"


def _sample(path: Path | None) -> str | None:
    """Tell sets of weights apart without reading gigabytes, in a way that survives a copy."""
    if path is None:
        return None
    try:
        return f"a file of {path.stat().st_size} bytes ({sampled_digest(path)[:12]})"
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}. Check the path.") from error


def _canonical(value: object) -> object:
    """Return a form that is the same in whichever locale the value was typed."""
    return json.loads(as_typed(json.dumps(value, ensure_ascii=False)))


def _quoted(value: object) -> str:
    text = "unset" if value is None else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _MAX_QUOTED_CHARACTERS else f"{text[:_MAX_QUOTED_CHARACTERS]}..."
