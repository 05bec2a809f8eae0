"""Converted models: VLM_HOME/models/<name>/<quant>/."""

from contextlib import suppress
from pathlib import Path

from vlm_pipeline.errors import ModelError
from vlm_pipeline.models.resolver import QUANTS, TAG_PREFIX, ModelSource, resolve
from vlm_pipeline.models.store.manifest import DamagedModelError, Manifest
from vlm_pipeline.options.model import Quant
from vlm_pipeline.runtime.progress import Progress
from vlm_pipeline.storage import atomic, cache
from vlm_pipeline.storage.paths import vlm_home


def fetch(source: ModelSource, quant: Quant | None, progress: Progress, *, mend: bool = False) -> Path:
    """The folder of a converted model. Only a first use, or mending a damaged one, touches the network."""
    copies = source.copies()
    quant = quant or next((each for each in QUANTS if copies[each].is_dir()), QUANTS[0])
    folder = copies[quant]
    if _is_ready(source, folder, mend):
        return folder
    from vlm_pipeline.models.convert.conversion import convert

    checkpoint = source.path if source.is_local else _download(source.name, progress)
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
    copies = resolve(model).copies().values()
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


def _is_ready(source: ModelSource, folder: Path, mend: bool) -> bool:
    if not folder.is_dir():
        return False
    with suppress(*([DamagedModelError] if mend else [])):
        revision, checkpoint = Manifest.read(folder).revision, source.path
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
