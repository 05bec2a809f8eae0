"""What vlm records in a sidecar about its own work there, so that it never takes the owner's words for its own."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from vlm_pipeline.errors import InputError
from vlm_pipeline.metadata.xmp import SUBJECT, Xmp
from vlm_pipeline.storage.cache import digest
from vlm_pipeline.storage.fingerprints import content_digest, file_stamp

VERSION = 2  # 1 has no number, and only the first two of these lists
_WRITTEN = "vlm:Written"  # a digest of each text that vlm wrote, with its property
_RUNS = "vlm:Runs"  # a digest of each run's settings
_FILLED = "vlm:Filled"  # the properties that vlm wrote to
_PICTURES = "vlm:Pictures"  # the suffix, size, time and checksum of each file that was described
_VERSION = "vlm:Version"


class Ledger:
    """The vlm: properties of one packet."""

    def __init__(self, xmp: Xmp) -> None:
        self._xmp = xmp
        self._marks = set(xmp.texts(_WRITTEN))
        self._filled = set(xmp.texts(_FILLED))
        self.runs = set(xmp.texts(_RUNS))
        number = "".join(xmp.texts(_VERSION)[:1])
        self.version = int(number) if number.isdecimal() else 1

    def is_ours(self, name: str, text: str) -> bool:
        """Whether vlm wrote this text here and nobody has changed it since."""
        return digest(name, text) in self._marks

    def mark(self, name: str, text: str) -> None:
        """Record that vlm wrote this text."""
        self._marks.add(digest(name, text))

    def unmark(self, name: str, text: str) -> None:
        """Record that this text is the owner's."""
        self._marks.discard(digest(name, text))

    def has_losses(self) -> bool:
        """Whether another program has dropped a caption of ours, or all of our keywords."""
        if self.version == 1:
            return bool(self._marks - self._present_marks())
        return any(map(self.has_lost, self._filled))

    def has_lost(self, name: str) -> bool:
        """A caption that was edited is not lost. Nor are keywords of which only some are gone: that is weeding."""
        texts = self._xmp.texts(name)
        is_there = any(self.is_ours(name, text) for text in texts) if name == SUBJECT else bool(texts)
        return not is_there and (name in self._filled or self.version == 1)

    def is_outdated(self, picture: str) -> bool:
        """Whether the picture has changed since it was described."""
        entry = self._entry(picture)
        if entry is None:
            return False
        stamp, _, checksum = entry.rpartition(" ")
        return stamp != _stamp(picture) and checksum != _checksum(picture)

    def save(self, picture: str, places: tuple[str, ...]) -> None:
        """Write the record into the packet. `places` are the properties whose loss is to be noticed."""
        self._marks &= self._present_marks()
        filled = [name for name in places if any(self.is_ours(name, text) for text in self._xmp.texts(name))]
        pictures = set(self._xmp.texts(_PICTURES)) - {self._entry(picture)}
        pictures.add(f"{_stamp(picture)} {_checksum(picture)}")
        for name, items in ((_WRITTEN, self._marks), (_RUNS, self.runs), (_FILLED, filled), (_PICTURES, pictures)):
            self._xmp.remove(name)
            self._xmp.add_items(name, sorted(items))
        self._xmp.set_text(_VERSION, str(VERSION))

    def _present_marks(self) -> set[str]:
        return {digest(name, text) for name in self._xmp.names() for text in self._xmp.texts(name)}

    def _entry(self, picture: str) -> str | None:
        return next((each for each in self._xmp.texts(_PICTURES) if each.startswith(f"{_suffix(picture)} ")), None)


def _suffix(picture: str) -> str:
    return Path(picture).suffix.lower() or "."


def _stamp(picture: str) -> str:
    with _reading(picture):
        size, time = file_stamp(picture)
    return f"{_suffix(picture)} {size} {time}"


def _checksum(picture: str) -> str:
    with _reading(picture):
        return content_digest(picture)


@contextmanager
def _reading(picture: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot read {picture}: {error.strerror}. Check the path and its permissions.") from None
