"""What a run remembers beside its rows: the settings that decide its answers, and which items it has seen."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vlm_pipeline.errors import InputError, ModelError
from vlm_pipeline.models.loading import locate
from vlm_pipeline.models.resolver import resolve
from vlm_pipeline.models.store.combinations import apply_saved
from vlm_pipeline.models.store.manifest import Manifest
from vlm_pipeline.options.fields import Options
from vlm_pipeline.options.model import PLACEMENT, ModelOptions
from vlm_pipeline.runtime.devices import CPU
from vlm_pipeline.runtime.gpu import start_provider
from vlm_pipeline.runtime.progress import Progress
from vlm_pipeline.storage.atomic import replacing
from vlm_pipeline.storage.cache import digest
from vlm_pipeline.storage.text import as_typed
from vlm_pipeline.tasks.base import Task

RunSettings = dict[str, Any]  # JSON values, by the name of their option

# These change where and how fast a model runs, so a job may be resumed with others.
_PLACEMENT = {*PLACEMENT, "lib", "rkllm_version", "cpu_mask", "base_domain_id", "embed_flash"}
_SAMPLES, _SAMPLE_BYTES = 32, 2**15
_MAX_QUOTED_CHARACTERS = 80


def task_settings(task: Task) -> RunSettings:
    groups = [each for each in vars(task).values() if isinstance(each, Options)]
    options = {name: value for group in groups for name, value in group.as_keywords().items()}
    if options.get("keywords") not in (None, "builtin"):  # by what the file says, not by its name
        options["keywords"] = f"a list of {len(vocabulary := vars(task)['vocabulary'])} ({digest(vocabulary)})"
    options.pop("pages", None)  # chooses items, and changes no answer
    if options.get("style") == "short" and not options.get("prompt"):  # the default, spelt out
        options["style"] = None
    return _as_json(options)


def model_settings(options: ModelOptions, progress: Progress) -> RunSettings:
    """Names the model by what it is, not by how it was spelled. A first use downloads it, but it is not loaded."""
    options = apply_saved(options)
    settings = {name: value for name, value in options.as_keywords().items() if name not in _PLACEMENT}
    if (source := resolve(options.model)).kind == "rkllm":
        decoder, encoder = source.path, options.vision_encoder
    else:
        files = locate(options, progress)
        decoder, encoder = files.decoder, options.vision_encoder or files.mmproj
        settings["precision"] = _precision(options)
    settings |= {"model": _sample(decoder), "vision_encoder": _sample(encoder), "lora": _sample(options.lora)}
    if source.kind not in ("rkllm", "gguf"):
        manifest = Manifest.read(decoder.parent)
        settings |= {"model": f"{manifest.source}@{manifest.revision[:12]}", "quant": manifest.quant}
        if options.vision_encoder is None:
            settings["vision_encoder"] = None
    return _as_json(settings)


def difference(before: RunSettings, now: RunSettings) -> str | None:
    """The first option that changed, in words. One that only a later vlm has does not count."""
    before = before | {"merge_blank": False} if now.get("merge_blank") and "merge_blank" not in before else before
    for name in sorted(before, key=lambda name: name != "model"):
        if _canonical(before[name]) != _canonical(now.get(name)):
            return f"[[{name}]] {_quoted(before[name])}, and it is now {_quoted(now.get(name))}"
    return None


def raised_limits(before: RunSettings, now: RunSettings) -> RunSettings:
    """Failed rows ask for these, so a job may be resumed with more of them."""
    limits = {name: now.get(name) or 0 for name in ("max_new_tokens", "max_context_len")}
    return {name: value for name, value in limits.items() if value > (before.get(name) or 0)}


def _precision(options: ModelOptions) -> str:
    """fp16 counts as fp32, so that a run can go on in either."""
    if options.precision:
        return "int8" if options.precision == "int8" else "fp32"
    device = options.encoder_provider or options.device
    return "int8" if (start_provider(device) if device == "auto" else device) in ("cpu", CPU) else "fp32"


def _sample(path: Path | None) -> str | None:
    """Tells sets of weights apart without reading gigabytes, and survives a copy."""
    if path is None:
        return None
    try:
        size = path.stat().st_size
        state = hashlib.sha256()
        with path.open("rb") as file:
            for index in range(_SAMPLES + 1):
                file.seek(max(0, size - _SAMPLE_BYTES) * index // _SAMPLES)
                state.update(file.read(_SAMPLE_BYTES))
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    return f"a file of {size} bytes ({state.hexdigest()[:12]})"


def _canonical(value: object) -> object:
    """The same in whichever locale it was typed."""
    if isinstance(value, list):
        return list(map(_canonical, value))
    if isinstance(value, dict):
        return {_canonical(name): _canonical(each) for name, each in value.items()}
    return as_typed(value) if isinstance(value, str) else value


def _as_json(settings: RunSettings) -> RunSettings:
    return dict(json.loads(json.dumps(settings, default=str)))


def _quoted(value: object) -> str:
    text = "unset" if value is None else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _MAX_QUOTED_CHARACTERS else f"{text[:_MAX_QUOTED_CHARACTERS]}..."


FORMAT_VERSION = 2
STATE = "state.json"


@dataclass(kw_only=True)
class RunState:
    settings: RunSettings
    overwriting_since: int | None = None  # the file system's time in ns, while an --overwrite run is unfinished
    table_digest: str | None = None  # of the CSV or Parquet file as it was last written
    stamps: list[str] | None = None  # only in a state of version 1

    def write(self, folder: Path) -> None:
        record = {"format_version": 1, **vars(self)}
        if self.stamps is None:
            del record["stamps"]
            record["format_version"] = FORMAT_VERSION
        with replacing(folder / STATE) as file:
            file.write(json.dumps(record).encode() + b"\n")

    @classmethod
    def read(cls, folder: Path) -> "RunState | None":
        """None if it is missing or damaged."""
        try:
            record = json.loads((folder / STATE).read_bytes())
            if (version := record.pop("format_version")) <= FORMAT_VERSION:
                return cls(**record)
        except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
            return None
        raise InputError(
            f"{folder / STATE} has run state format version {version}, and this vlm reads up to {FORMAT_VERSION}. "
            "Upgrade vlm."
        )
