"""Converted models: VLM_HOME/models/<name>/<quant>/."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from vlm_pipeline.errors import ModelError
from vlm_pipeline.models.store.manifest import DamagedModelError, Manifest
from vlm_pipeline.options.model import Quant
from vlm_pipeline.runtime.progress import Progress
from vlm_pipeline.storage import atomic, cache
from vlm_pipeline.storage.paths import expand_home, vlm_home

ALIASES = {
    "smolvlm-256m": "HuggingFaceTB/SmolVLM-256M-Instruct",
    "smolvlm-500m": "HuggingFaceTB/SmolVLM-500M-Instruct",
}
HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
TAGGED_ID = re.compile(rf"({HUB_ID.pattern}):(\w[\w.-]*?)(?:\.gguf)?", re.ASCII)
TAG_PREFIX = "gguf-"
QUANTS: tuple[Quant, ...] = get_args(Quant)  # in order of preference


@dataclass(frozen=True)
class Source:
    """A checkpoint on the hub, or in a local folder."""

    name: str
    is_local: bool

    @classmethod
    def named(cls, model: str) -> "Source":
        path = expand_home(model)
        if model.lower() in ALIASES:
            return cls(ALIASES[model.lower()], is_local=False)
        # A folder's converted copy outlives the folder.
        if (local := cls(str(path.resolve()), is_local=True)).stored_quants() or (model and path.is_dir()):
            return local
        if HUB_ID.fullmatch(model):
            return cls(model, is_local=False)
        raise ModelError(
            f"Unknown model {model!r}. Use {' or '.join(ALIASES)}, a hub id such as owner/name, "
            "a checkpoint folder, or a .gguf or .rkllm file."
        )

    @property
    def home(self) -> Path:
        name = f"local--{cache.digest(self.name)}" if self.is_local else self.name.lower().replace("/", "--")
        return vlm_home() / "models" / name

    def stored_quants(self) -> list[Quant]:
        return [quant for quant in QUANTS if (self.home / quant).is_dir()]


def tagged_folder(repo: str, tag: str) -> Path:
    """Where `repo:tag`, which the hub already has as GGUF, is kept."""
    return Source(repo, is_local=False).home / f"{TAG_PREFIX}{tag.lower()}"


def fetch(model: str, quant: Quant | None, progress: Progress, *, mend: bool = False) -> Path:
    """The folder of a converted model. Only a first use, or mending a damaged one, touches the network."""
    source = Source.named(model)
    quant = quant or (*source.stored_quants(), QUANTS[0])[0]
    folder = source.home / quant
    if _is_ready(source, folder, mend):
        return folder
    from vlm_pipeline.models.convert.conversion import convert

    checkpoint = Path(source.name) if source.is_local else _download(source.name, progress)
    with atomic.locked(folder):
        if not _is_ready(source, folder, mend):
            revision = _folder_revision(checkpoint) if source.is_local else checkpoint.name
            with atomic.staged(folder) as draft:
                convert(checkpoint, draft, quant, progress)
                files = cache.file_sizes(draft)
                Manifest(source=source.name, revision=revision, quant=quant, files=files).write(draft)
    return folder


def stored() -> list[Path]:
    paths = (vlm_home() / "models").glob("*/*")
    return sorted(path for path in paths if path.name in QUANTS or path.name.startswith(TAG_PREFIX))


def remove(model: str, quant: Quant | None) -> list[Path]:
    """Delete one converted copy of a model, or all of them."""
    if tagged := TAGGED_ID.fullmatch(model):
        copies = [tagged_folder(*tagged.groups())]
    else:
        copies = [Source.named(model).home / each for each in QUANTS]
    removed = [folder for folder in copies if folder.is_dir() and quant in (None, folder.name)]
    if not removed:
        raise ModelError(f"{model} {f'in {quant} ' if quant else ''}is not in the store. See `vlm list`.")
    for folder in removed:
        atomic.remove(folder)
    return removed


def _download(repo: str, progress: Progress) -> Path:
    from vlm_pipeline.models.convert import conversion
    from vlm_pipeline.models.store import hub

    conversion.check_supported(hub.read_config(repo), repo)
    return hub.download(repo, hub.CHECKPOINT_FILES, progress)


def _is_ready(source: Source, folder: Path, mend: bool) -> bool:
    if not folder.is_dir():
        return False
    with suppress(*([DamagedModelError] if mend else [])):
        revision, checkpoint = Manifest.read(folder).revision, Path(source.name)
        if mend and not has_sound_headers(folder):
            return False
        has_weights = source.is_local and any(checkpoint.glob("*.safetensors"))
        return not has_weights or revision == _folder_revision(checkpoint)
    return False


def has_sound_headers(folder: Path) -> bool:
    from vlm_pipeline.gguf_format.reader import GgufFile

    try:
        for path in folder.glob("*.gguf"):
            GgufFile(path)
    except ModelError:
        return False
    return True


def _folder_revision(folder: Path) -> str:
    files = sorted(path for path in folder.iterdir() if path.suffix in (".json", ".jinja", ".safetensors"))
    return cache.digest([(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files])
