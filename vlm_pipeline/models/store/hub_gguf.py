"""`owner/repo:Q4_K_M`: a decoder that the hub already has as GGUF, and its mmproj."""

import glob
import os
import re
import shutil
from itertools import takewhile
from pathlib import Path

from vlm_pipeline.errors import ModelError
from vlm_pipeline.gguf_format.reader import SPLIT_NAME, GgufFile
from vlm_pipeline.gguf_format.writer import write_joined
from vlm_pipeline.models.pairing import is_mmproj_name
from vlm_pipeline.models.resolver import ModelSource
from vlm_pipeline.models.store.checkpoints import has_sound_headers
from vlm_pipeline.models.store.manifest import DECODER, MMPROJ, DamagedModelError, Manifest
from vlm_pipeline.runtime.progress import Progress
from vlm_pipeline.storage import atomic, cache

MMPROJ_PREFERENCE = ("f16", "bf16", "f32")  # then any other


def fetch_tagged(source: ModelSource, progress: Progress, *, mend: bool = False) -> Path:
    """A folder in the store, like a converted model's. Only a first use, or mending it, touches the network."""
    repo, tag, (folder,) = source.name, source.tag, source.copies().values()
    if _is_ready(folder, mend):
        return folder
    from vlm_pipeline.models.store import hub

    names = hub.list_files(repo)
    parts = choose_decoder(names, repo, tag)
    mmproj = choose_mmproj(names, repo, parts[0])
    snapshot = hub.download(repo, [glob.escape(name) for name in (*parts, mmproj) if name], progress)
    decoder = GgufFile(snapshot / parts[0])
    with atomic.locked(folder):
        if not _is_ready(folder, mend):
            with atomic.staged(folder) as draft:
                if len(decoder.paths) > 1:
                    progress("Joining the decoder's parts", 0)
                    write_joined(draft / DECODER, decoder)
                else:
                    _link(decoder.path, draft / DECODER)
                if mmproj:
                    _link(snapshot / mmproj, draft / MMPROJ)
                files = cache.file_sizes(draft)
                Manifest(source=f"{repo}:{tag}", revision=snapshot.name, quant=tag, files=files).write(draft)
    return folder


def choose_decoder(names: list[str], repo: str, tag: str) -> list[str]:
    """The file whose name ends with `tag`, or its parts."""
    models: dict[str, list[str]] = {}
    for name in sorted(names):
        if name.endswith(".gguf") and not is_mmproj_name(Path(name).name):
            models.setdefault(_stem(name), []).append(name)
    matches = [stem for stem in models if re.search(rf"(^|[-._/]){re.escape(tag)}$", stem, re.IGNORECASE)]
    if len(matches) == 1:
        return models[matches[0]]
    if not models:
        raise ModelError(f"{repo} has no GGUF model. For a checkpoint, leave out :{tag}.")
    listed = ", ".join(Path(stem).name for stem in matches or models)
    raise ModelError(
        f"{repo} has {'several files' if matches else 'no file'} for {tag}. "
        f"After the colon, give the end of one of: {listed}."
    )


def choose_mmproj(names: list[str], repo: str, decoder: str) -> str | None:
    candidates = sorted(name for name in names if is_mmproj_name(Path(name).name))
    # A repository of several models names each mmproj after its decoder.
    own = [name for name in candidates if _model_words(name) and _model_words(name) == _model_words(decoder)]
    candidates = own or candidates
    if len({_model_words(name) for name in candidates}) > 1:
        raise ModelError(
            f"Cannot tell which mmproj of {repo} belongs to {decoder}: {', '.join(candidates)}. "
            "Download the two files, and pass them as [[model]] and [[vision_encoder]]."
        )
    preferred = (name for kind in MMPROJ_PREFERENCE for name in candidates if kind in _words(name))
    return next(preferred, candidates[0] if candidates else None)


def _stem(name: str) -> str:
    return split[1] if (split := SPLIT_NAME.fullmatch(name)) else name.removesuffix(".gguf")


def _words(name: str) -> list[str]:
    return re.split(r"[-._]", Path(_stem(name)).name.lower())


def _model_words(name: str) -> tuple[str, ...]:
    """The words of a file's name before its quantisation."""
    words = (word for word in _words(name) if word not in ("mmproj", "model"))
    return tuple(takewhile(lambda word: not re.fullmatch(r"[it]?q\d|b?fp?(16|32)", word), words))


def _link(source: Path, target: Path) -> None:
    """A hard link takes no room, and outlives the hub client's cache."""
    try:
        os.link(source.resolve(), target)
    except OSError:
        shutil.copyfile(source, target)


def _is_ready(folder: Path, mend: bool) -> bool:
    try:
        return folder.is_dir() and bool(Manifest.read(folder)) and (not mend or has_sound_headers(folder))
    except DamagedModelError:
        if mend:
            return False
        raise
