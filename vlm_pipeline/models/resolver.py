"""What a --model value means. Nothing else looks at its form."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from vlm_pipeline.errors import ModelError
from vlm_pipeline.models.catalogue import ALIASES
from vlm_pipeline.models.store.manifest import DECODER
from vlm_pipeline.options.model import Quant
from vlm_pipeline.storage.cache import digest
from vlm_pipeline.storage.paths import expand_home, vlm_home

QUANTS: tuple[Quant, ...] = get_args(Quant)  # in order of preference
TAG_PREFIX = "gguf-"
FILE_SUFFIXES = (".rkllm", ".gguf")
_HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::(\w[\w.-]*?)(?:\.gguf)?)?", re.ASCII)


@dataclass(frozen=True)
class ModelSource:
    kind: Literal["rkllm", "gguf", "converted", "checkpoint", "hub_checkpoint", "hub_gguf"]
    name: str  # a hub id, or an absolute path
    tag: str = ""  # which of a repository's GGUF files

    @property
    def is_local(self) -> bool:
        return not self.kind.startswith("hub")

    @property
    def path(self) -> Path:
        return Path(self.name)

    def copies(self) -> dict[str, Path]:
        """Where the store keeps it, or would, by quantisation."""
        name = f"local--{digest(self.name)}" if self.is_local else self.name.lower().replace("/", "--")
        names = [f"{TAG_PREFIX}{self.tag.lower()}"] if self.tag else QUANTS
        return {each: vlm_home() / "models" / name / each for each in names}


def resolve(model: str) -> ModelSource:
    path, hub_id = expand_home(model), _HUB_ID.fullmatch(model)
    if hub_id and hub_id[2] and not path.exists():
        return ModelSource("hub_gguf", hub_id[1], hub_id[2])
    if path.is_file() or path.suffix.lower() in FILE_SUFFIXES:
        return ModelSource("rkllm" if path.suffix.lower() == ".rkllm" else "gguf", str(path.absolute()))
    if (path / DECODER).is_file():
        return ModelSource("converted", str(path.absolute()))
    if model.lower() in ALIASES:
        return ModelSource("hub_checkpoint", ALIASES[model.lower()])
    local = ModelSource("checkpoint", str(path.resolve()))
    if (model and path.is_dir()) or any(map(Path.is_dir, local.copies().values())):  # a copy outlives its folder
        return local
    if hub_id:
        return ModelSource("hub_checkpoint", model)
    raise ModelError(
        f"Unknown model {model!r}. Use an alias from `vlm list --available`, such as smolvlm-500m, "
        "a hub id such as owner/name, a checkpoint folder, or a .gguf or .rkllm file."
    )


def absolute_name(model: str) -> str:
    """A name that means the same in any working folder."""
    return source.name if (source := resolve(model)).is_local else model


def alias_of(name: str) -> str:
    return next((alias for alias, repo in ALIASES.items() if repo.lower() == name.lower()), name)


def display_name(model: str) -> str:
    """Without this machine's folders, which a server's clients need not learn."""
    path = expand_home(model)
    return model if not path.exists() else path.stem if path.is_file() else path.resolve().name
