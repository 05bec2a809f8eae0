"""Files that come from a browser, and pictures that go to one. All lie in Gradio's upload folder."""

import os
import secrets
import shutil
from collections.abc import Callable
from contextlib import closing, suppress
from mimetypes import guess_type
from pathlib import Path
from typing import BinaryIO
from urllib.parse import quote

from gradio.utils import get_upload_folder
from PIL import Image

from vlm_pipeline.errors import ImageError, InputError
from vlm_pipeline.images import Rgb
from vlm_pipeline.images.readers.containers import check_video
from vlm_pipeline.images.readers.pillow_formats import identify
from vlm_pipeline.images.reading import open_document, read_pages

PREVIEW_PIXELS = 512  # of the longer side
ONLY_UPLOADS = "Only uploaded files are read, never a path or an address. Upload the file."


def uploaded(path: str) -> Path:
    """Refuses anything but an upload."""
    if not Path(os.path.realpath(path)).is_relative_to(os.path.realpath(get_upload_folder())):
        raise InputError(ONLY_UPLOADS)
    if not Path(path).is_file():
        raise InputError(f"The upload {Path(path).name} has expired. Upload it again.")
    return Path(path)


def url_of(path: Path) -> str:
    return f"gradio_api/file={quote(path.as_posix())}"


def is_video(path: Path) -> bool:
    """By content. The name only decides which error a damaged file gets."""
    if _passes(identify, path):
        return False
    return _passes(check_video, path) or (guess_type(path.name)[0] or "").startswith("video/")


def pages_of(path: Path, pages: str | None) -> str | None:
    """The pages setting stays on from one question to the next, so it applies to documents alone."""
    if pages is not None:
        with suppress(ImageError), open_document(path) as document:  # reading it will report the error
            return pages if document.is_pdf or len(document.pages) > 1 else None
    return None


def cover(path: Path, pages: str | None = None) -> Rgb:
    """The picture that stands for a file."""
    if is_video(path):
        from vlm_pipeline.images.readers.video import read_frames  # OpenCV is slow to import

        with closing(read_frames(path, 1)) as frames:
            return next(frames).rgb
    with closing(read_pages(path, pages_of(path, pages))) as chosen:
        return next(chosen).rgb


class Folder:
    """Files that are removed together, under a name that nobody else can guess."""

    def __init__(self) -> None:
        self._root = Path(get_upload_folder()) / secrets.token_hex(16)

    def new_path(self, name: str) -> Path:
        folder = self._root / secrets.token_hex(8)
        folder.mkdir(parents=True)
        return folder / name

    def keep(self, source: Path) -> Path:
        """A copy that outlives Gradio's sweep of old uploads."""
        target = self.new_path(source.name)
        try:
            target.hardlink_to(source)
        except OSError:
            shutil.copyfile(source, target)
        return target

    def show(self, rgb: Rgb) -> str:
        """The address of a small JPEG, which any browser can draw whatever the upload's format was."""
        picture = Image.fromarray(rgb)
        picture.thumbnail((PREVIEW_PIXELS, PREVIEW_PIXELS))
        picture.save(path := self.new_path("preview.jpg"), quality=88)
        return url_of(path)

    def empty(self) -> None:
        shutil.rmtree(self._root, ignore_errors=True)


def _passes(check: Callable[[BinaryIO, str], object], path: Path) -> bool:
    with path.open("rb") as file:
        try:
            check(file, path.name)
        except ImageError:
            return False
    return True
