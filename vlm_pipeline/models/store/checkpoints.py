"""Stored models: VLM_HOME/models/<name>/<quant>/. Each is checked in full before it is used."""

from contextlib import suppress
from pathlib import Path

from vlm_pipeline.errors import ModelError, VlmError, notify, template_of
from vlm_pipeline.gguf_format.reader import GgufFile
from vlm_pipeline.models.resolver import QUANTS, TAG_PREFIX, ModelSource, resolve
from vlm_pipeline.models.store import origins
from vlm_pipeline.models.store.manifest import MANIFEST, DamagedModelError, Manifest
from vlm_pipeline.options.model import Quant
from vlm_pipeline.runtime.progress import Progress
from vlm_pipeline.storage import atomic
from vlm_pipeline.storage.cache import Checksums, file_sizes
from vlm_pipeline.storage.paths import same_file, vlm_home

# When a model's checksums were taken. Files that an earlier vlm left without any may have been damaged already.
AS_MADE, AS_FOUND = "as made", "as found"


def fetch(source: ModelSource, quant: Quant | None, progress: Progress, *, mend: bool = False) -> Path:
    """The folder of a sound copy. Only a first use, or rebuilding a damaged one, touches the network.

    With `mend`, what it was made from is checked too, and may be downloaded for that.
    """
    copies = source.copies()
    folder = copies[quant] if quant else next(filter(Path.is_dir, copies.values()), next(iter(copies.values())))
    if _is_missing(source, folder):
        original = origins.obtain(source, progress)  # before the lock, so that a mistyped name leaves nothing
        with atomic.locked(folder):
            if _is_missing(source, folder):  # unless another process was quicker
                _write(source, original, folder, progress)
    elif damage := _damage(folder):
        try:
            _rebuild(source, folder, progress)
        except VlmError as error:
            raise DamagedModelError(f"{damage}, and cannot be rebuilt. {template_of(error)}") from error
    elif _is_unproven(folder, mend):
        with suppress(VlmError), atomic.locked(folder):  # in a read-only store it is used as it is
            if _is_unproven(folder, mend):
                _adopt(source, folder, progress, mend)
    elif mend:
        origins.mend_download(source, Manifest.read(folder).revision, progress)
    return folder


def check(folder: Path, progress: Progress, *, mend: bool = False) -> None:
    """Of a model that was named by its path. Rebuilding replaces the whole folder, so only the store's are rebuilt."""
    name, source = folder.resolve().name, None
    with suppress(ModelError):
        source = resolve(Manifest.parse(folder).source)
    if source and name in source.copies() and same_file(folder, source.copies()[name]):
        fetch(source, next((quant for quant in QUANTS if quant == name), None), progress, mend=mend)
    elif damage := _damage(folder):
        raise DamagedModelError(f"{damage}. Copy the model again, or run `vlm pull` with its name.")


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


def _is_missing(source: ModelSource, folder: Path) -> bool:
    """Or made from a local checkpoint that has changed since."""
    if not folder.is_dir():
        return True
    if source.is_local and any(source.path.glob("*.safetensors")):
        with suppress(DamagedModelError):
            return Manifest.parse(folder).revision != origins.folder_revision(source.path)
    return False


def _damage(folder: Path) -> str | None:
    try:
        manifest = Manifest.parse(folder)
    except DamagedModelError:
        return f"{folder / MANIFEST} is damaged"
    if record := Checksums.read(folder):
        return record.damage(folder)
    name = manifest.wrong_size(folder) or next((name for name in manifest.files if not _opens(folder / name)), None)
    return f"{folder / name} is damaged" if name else None


def _opens(path: Path) -> bool:
    with suppress(ModelError):
        return bool(GgufFile(path))
    return False


def _rebuild(source: ModelSource, folder: Path, progress: Progress) -> None:
    """From the same revision if that can be had, so that the answers stay the same."""
    with atomic.locked(folder):
        if damage := _damage(folder):
            notify(f"{damage}. Rebuilding the model.")
            original = None
            with suppress(ModelError):
                original = origins.obtain_again(source, Manifest.parse(folder), progress, online=True)
            _write(source, original or origins.obtain(source, progress), folder, progress)


def _is_unproven(folder: Path, mend: bool) -> bool:
    record = Checksums.read(folder)
    return record is None or (mend and record.key == AS_FOUND)


def _adopt(source: ModelSource, folder: Path, progress: Progress, mend: bool) -> None:
    """An earlier vlm's model has no checksums, so only making it again can show that it is sound."""
    manifest = Manifest.read(folder)
    try:
        _write(source, origins.obtain_again(source, manifest, progress, online=mend), folder, progress)
    except VlmError as error:
        Checksums.sign(folder, AS_FOUND, [MANIFEST, *manifest.files])
        if mend:
            doubt = f"{folder} was stored without checksums, and earlier damage cannot be ruled out."
            notify(f"{doubt} {template_of(error)}")


def _write(source: ModelSource, original: origins.Original, folder: Path, progress: Progress) -> None:
    """Hold `locked(folder)`."""
    name, quant = (f"{source.name}:{source.tag}", source.tag) if source.tag else (source.name, folder.name)
    with atomic.staged(folder) as draft:
        origins.write(original, draft, quant, progress)
        Manifest(source=name, revision=original.revision, quant=quant, files=file_sizes(draft)).write(draft)
        Checksums.sign(draft, AS_MADE)
