"""What a stored model is made from: a checkpoint folder, or a checkpoint or GGUF files on the hub.

The hub's client and the converter are slow to import, and a stored model needs neither.
"""

import fnmatch
import glob
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, cast

from vlm_pipeline.errors import ModelError, VlmError, notify, template_of
from vlm_pipeline.models.resolver import ModelSource
from vlm_pipeline.models.store import hub_gguf
from vlm_pipeline.models.store.manifest import MMPROJ, Manifest
from vlm_pipeline.options.model import Quant
from vlm_pipeline.runtime.progress import Progress, silent
from vlm_pipeline.storage.cache import digest

if TYPE_CHECKING:
    from vlm_pipeline.models.store.hub import Repository


@dataclass(frozen=True)
class Original:
    folder: Path
    revision: str  # the hub's commit, or `folder_revision`
    decoder: str | None = None  # the first part, if the files are GGUF already
    mmproj: str | None = None


def obtain(source: ModelSource, progress: Progress, revision: str | None = None, *, online: bool = True) -> Original:
    if source.is_local:
        if not source.path.is_dir():
            raise ModelError(f"The checkpoint {source.path} is gone. Restore it, and run the same command again.")
        return Original(source.path, folder_revision(source.path))
    from vlm_pipeline.models.store import hub

    repo = hub.Repository(source.name, revision, online=online)
    if not source.tag:
        if online:
            _check_convertible(repo)
        folder = repo.download(hub.CHECKPOINT_FILES, progress)
        return Original(folder, folder.name)
    names = repo.list_files()
    parts = hub_gguf.choose_decoder(names, repo.name, source.tag)
    mmproj = hub_gguf.choose_mmproj(names, repo.name, parts[0])
    folder = repo.download([glob.escape(name) for name in (*parts, mmproj) if name], progress)
    return Original(folder, folder.name, parts[0], mmproj)


def obtain_again(source: ModelSource, manifest: Manifest, progress: Progress, *, online: bool) -> Original:
    """The revision that a stored model was made from. The network is used only if the hub client's cache lacks it."""
    try:
        original = obtain(source, progress, manifest.revision, online=False)
        lacks_mmproj = source.tag and MMPROJ in manifest.files and not original.mmproj
        if lacks_mmproj or not (source.tag or any(original.folder.glob("*.safetensors"))):
            raise ModelError(f"{original.folder} has lost its weights. Restore them, and run the same command again.")
    except VlmError:
        if source.is_local or not online:
            raise
        return obtain(source, progress, manifest.revision)
    return original


def mend_download(source: ModelSource, revision: str, progress: Progress) -> None:
    """The stored model is sound, so a failure here is only a warning."""
    if not source.is_local:
        from vlm_pipeline.models.store import hub

        try:
            hub.Repository(source.name, revision).mend_cached(progress)
        except VlmError as error:
            notify(f"{template_of(error)} The stored model is not affected.")


def write(original: Original, target: Path, quant: str, progress: Progress) -> None:
    if original.decoder:
        mmproj = original.folder / original.mmproj if original.mmproj else None
        hub_gguf.place(original.folder / original.decoder, mmproj, target, progress)
    else:
        from vlm_pipeline.models.convert.conversion import convert

        convert(original.folder, target, cast(Quant, quant), progress)


def folder_revision(folder: Path) -> str:
    files = sorted(path for path in folder.iterdir() if path.suffix in (".json", ".jinja", ".safetensors"))
    return digest([(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files])


def _check_convertible(repository: "Repository") -> None:
    """Before the weights are fetched."""
    from vlm_pipeline.models.convert.checkpoint import read_json
    from vlm_pipeline.models.convert.conversion import check_supported
    from vlm_pipeline.models.store import hub

    repo, names = repository.name, None
    with suppress(VlmError):  # the hub client's cache may still have it
        names = repository.list_files()
    if names is not None and not ("config.json" in names and fnmatch.filter(names, hub.WEIGHTS)):
        if tags := hub_gguf.tags(names):
            raise ModelError(
                f"{repo} has GGUF files. Name one, as in {repo}:{tags[0]}. Its tags are: {', '.join(tags)}."
            )
        raise ModelError(f"{repo} has neither GGUF files nor a config.json with safetensors. Use another repository.")
    check_supported(read_json(repository.download(["config.json"], silent) / "config.json"), repo)
