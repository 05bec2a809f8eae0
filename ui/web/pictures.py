"""JPEGs of visitors' files, which any browser can draw whatever the file's format is."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from functools import lru_cache
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw, ImageOps

from vlm_pipeline.encoders.base import Views
from vlm_pipeline.errors import VlmError
from vlm_pipeline.images.readers.video import is_video, read_frame, read_frames_at
from vlm_pipeline.images.reading import read_page
from vlm_pipeline.storage.atomic import replacing
from vlm_pipeline.storage.cache import digest

SMALL, LARGE = 480, 2000  # The longer side, in pixels.
SURE, DOUBTFUL = (79, 70, 229), (245, 158, 11)

Mark = tuple[Sequence[float], tuple[int, int, int]]  # A box in the file's own units, and its colour.


def thumbnail(file: Path, row: Mapping[str, Any], folder: Path | None = None) -> Path:
    """Return a small picture of a file, or of the page or scene that `row` names. It is kept in `folder`, or beside."""
    place = str(file), file.stat().st_mtime_ns, row.get("page"), row.get("start"), row.get("end")
    target = (folder or file.parent) / f"{digest(place)}.jpg"
    if not target.exists():
        save(picture_of(file, row), target, SMALL)
    return target


def picture_of(file: Path, row: Mapping[str, Any]) -> Image.Image:
    if "time" in row:
        return Image.fromarray(read_frame(file, row["time"]))
    if is_video(file):
        with closing(read_frames_at(file, [(row.get("start", 0) + row.get("end", 0)) / 2])) as frames:
            return Image.fromarray(next(frames).rgb)
    return Image.fromarray(read_page(file, row.get("page", 1), SMALL**2).rgb)


def marked(file: Path, page: int, marks: Iterable[Mark], around: Sequence[float] | None = None) -> Path | None:
    """Return a large picture of a page with boxes on it, or its part `around` one box, if the file can be read."""
    marks = list(marks)
    target = file.with_name(f"{digest((page, marks, around))}.jpg")
    if target.exists():
        return target
    try:
        clean, scale = _large_page(file, page)
    except VlmError:
        return None
    picture = clean.copy()
    drawing = ImageDraw.Draw(picture, "RGBA")
    width = max(2, max(picture.size) // 500)
    for (left, top, right, bottom), colour in marks:
        box = left * scale - width, top * scale - width, right * scale + width, bottom * scale + width
        drawing.rounded_rectangle(box, 2 * width, (*colour, 40), colour, width)
    if around:
        left, top, right, bottom = (side * scale for side in around)
        across, down = picture.width * 0.8, picture.height * 0.035
        corner = min(picture.width, right + across), min(picture.height, bottom + down)
        picture = picture.crop((max(0, left - across), max(0, top - down), *corner))
    save(picture, target, LARGE)
    return target


def save(picture: Image.Image, target: Path, longest: int) -> None:
    picture.thumbnail((longest, longest))
    with replacing(target) as file:
        picture.save(file, "JPEG", quality=88)


@lru_cache(4)  # A visitor goes through the fields of one page.
def _large_page(file: Path, number: int) -> tuple[Image.Image, float]:
    """Return a page, and its pixels for each of the file's own units."""
    page = read_page(file, number, LARGE**2, with_text=True)
    picture = Image.fromarray(page.rgb)
    width_in_units = picture.width * (page.text.points if page.text else page.reduction)
    picture.thumbnail((LARGE, LARGE))
    return picture, picture.width / width_in_units


def mosaic(views: Views) -> Image.Image:
    """Return an image's tiles side by side, each in a frame, or its one view."""
    rows, columns = views.tiles
    if not rows * columns:
        return Image.fromarray(views.pixels[0])
    tiles = [ImageOps.expand(Image.fromarray(tile), 6, SURE) for tile in views.pixels[: rows * columns]]
    width, height = tiles[0].size
    whole = Image.new("RGB", (columns * width, rows * height))
    for place, tile in enumerate(tiles):
        whole.paste(tile, (place % columns * width, place // columns * height))
    return whole


def placeholder() -> Image.Image:
    """Return what stands for a file that is gone or cannot be read."""
    return Image.new("RGB", (SMALL, SMALL), "lightgrey")
