"""`owner/repo:Q4_K_M`: a decoder that the hub already has as GGUF, and its mmproj."""

import os
import re
import shutil
from collections.abc import Iterable
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

from vlm_pipeline.errors import ModelError
from vlm_pipeline.gguf_format.reader import SPLIT_NAME, GgufFile
from vlm_pipeline.gguf_format.writer import write_joined
from vlm_pipeline.models.pairing import is_mmproj_name
from vlm_pipeline.models.store.manifest import DECODER, MMPROJ
from vlm_pipeline.runtime.progress import Progress

MMPROJ_PREFERENCE = ("f16", "bf16", "f32")  # then any other


def place(decoder: Path, mmproj: Path | None, target: Path, progress: Progress) -> None:
    """Under the names that a converted model's files have."""
    file = GgufFile(decoder)
    if len(file.paths) > 1:
        progress("Joining the decoder's parts", 0)
        write_joined(target / DECODER, file)
    else:
        _link(decoder, target / DECODER)
    if mmproj:
        _link(mmproj, target / MMPROJ)


def tags(names: list[str]) -> list[str]:
    """For each decoder, the shortest end of its name that no other shares."""
    stems = list(_decoders(names))

    def shortest(stem: str) -> str:
        name = Path(stem).name
        ends = [name[found.end() :] for found in re.finditer("[-.]", name)]
        return next((end for end in reversed(ends) if _matching(stems, end) == [stem]), name)

    return [shortest(stem) for stem in stems]


def choose_decoder(names: list[str], repo: str, tag: str) -> list[str]:
    """The file whose name ends with `tag`, or its parts."""
    models = _decoders(names)
    matches = _matching(models, tag)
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


def _decoders(names: list[str]) -> dict[str, list[str]]:
    """The parts of each, by its name without an ending."""
    models: dict[str, list[str]] = {}
    for name in sorted(names):
        if name.endswith(".gguf") and not is_mmproj_name(Path(name).name):
            models.setdefault(_stem(name), []).append(name)
    return models


def _matching(stems: Iterable[str], tag: str) -> list[str]:
    return [stem for stem in stems if re.search(rf"(^|[-._/]){re.escape(tag)}$", stem, re.IGNORECASE)]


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
    if os.name != "nt" or os.access(source, os.W_OK):  # Windows could not remove a read-only link.
        with suppress(OSError):
            return os.link(source.resolve(), target)
    shutil.copyfile(source, target)
