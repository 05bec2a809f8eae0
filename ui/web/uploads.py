"""Files that come from a browser, and the pictures of them that go back."""

import re
import secrets
import shutil
import weakref
from contextlib import closing, suppress
from pathlib import Path
from typing import BinaryIO

from PIL import Image

from vlm_pipeline.errors import ImageError
from vlm_pipeline.images import Rgb
from vlm_pipeline.images.readers.video import is_video, read_frames
from vlm_pipeline.images.reading import has_pages, read_page

PREVIEW_PIXELS = 512  # of the longer side
MAX_NAME_BYTES = 200
_UNSAFE = re.compile(r'[\x00-\x1f/\\:*?"<>|]|^\.+$')


class Upload:
    """Its folder is removed as soon as nothing refers to it."""

    def __init__(self, root: Path, name: str) -> None:
        self.id = secrets.token_hex(12)
        self.name = (
            _UNSAFE.sub("_", name).encode(errors="replace")[-MAX_NAME_BYTES:].decode(errors="ignore") or "upload"
        )
        self.previews = root / self.id
        self.path = self.previews / "0" / self.name
        self.path.parent.mkdir(parents=True)
        self.size = 0
        self.cover = ""
        weakref.finalize(self, shutil.rmtree, self.previews, ignore_errors=True)

    def show(self, rgb: Rgb, edge: int = PREVIEW_PIXELS) -> str:
        """The address of a small JPEG, which any browser can draw whatever the upload's format was."""
        name = f"{secrets.token_hex(6)}.jpg"
        save_preview(rgb, self.previews / name, edge)
        self.size += (self.previews / name).stat().st_size
        return f"vlm/previews/{self.id}/{name}"


def save_preview(rgb: Rgb, target: Path | BinaryIO, edge: int = PREVIEW_PIXELS) -> None:
    (picture := Image.fromarray(rgb)).thumbnail((edge, edge))
    picture.save(target, "JPEG", quality=88)


def cover(path: Path, page: int = 1, edge: int = PREVIEW_PIXELS) -> Rgb:
    """The picture that stands for a file."""
    if is_video(path):
        with closing(read_frames(path, 1)) as frames:
            return next(frames).rgb
    return read_page(path, page, edge**2).rgb


def pages_of(path: Path, pages: str | None) -> str | None:
    """The pages setting stays on from one question to the next, so it applies to documents alone."""
    if pages is not None:
        with suppress(ImageError):  # reading it will report the error
            return pages if has_pages(path) else None
    return None
