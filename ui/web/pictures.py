"""JPEGs of visitors' files, which any browser can draw whatever the file's format is."""

from functools import lru_cache
from pathlib import Path
from urllib.parse import quote

from PIL import Image, ImageOps

from vlm_pipeline.encoders.base import Views
from vlm_pipeline.errors import VlmError
from vlm_pipeline.images.readers.video import is_video, read_frames_at
from vlm_pipeline.storage.atomic import replacing
from vlm_pipeline.storage.cache import digest
from vlm_pipeline.tasks.base import Item, Row, read_item

SMALL, LARGE = 480, 2000  # The longer side, in pixels.


def url_of(file: Path) -> str:
    return f"gradio_api/file={quote(file.as_posix())}"


def save(picture: Image.Image, target: Path, longest: int = SMALL) -> Path:
    picture.thumbnail((longest, longest))
    with replacing(target) as file:
        picture.save(file, "JPEG", quality=88)
    return target


def picture_of(file: Path, row: Row) -> Image.Image:
    """Return a picture of a file, or of the page or scene that `row` names."""
    if "time" in row or not is_video(file):
        return Image.fromarray(read_item(Item({"page": 1} | row, images=(file,)), SMALL**2).rgb)
    (frame,) = read_frames_at(file, [(row.get("start", 0) + row.get("end", 0)) / 2])
    return Image.fromarray(frame.rgb)


def thumbnail_path(file: Path, row: Row) -> Path:
    return file.with_name(f"{digest(row.get('page'), row.get('time'))}.jpg")


def mosaic(views: Views) -> Image.Image:
    """Return an image's tiles side by side, each in a frame, or its one view."""
    rows, columns = views.tiles if all(views.tiles) else (1, 1)
    tiles = [ImageOps.expand(Image.fromarray(tile), 6, "#4f46e5") for tile in views.pixels[: rows * columns]]
    width, height = tiles[0].size
    whole = Image.new("RGB", (columns * width, rows * height))
    for place, tile in enumerate(tiles):
        whole.paste(tile, (place % columns * width, place // columns * height))
    return whole


def sheet(file: Path, row: Row, boxes: list[list[float]], is_doubtful: bool) -> str:
    """Return the HTML of the page or scene that `row` names, with marks on it. A close-up shows the first mark."""
    try:
        picture, width, height = _large(file, row.get("page", 1), row.get("time"))
    except VlmError:
        return ""
    insets = [(y0 / height, 1 - x1 / width, 1 - y1 / height, x0 / width) for x0, y0, x1, y1 in boxes]
    marks = "".join('<i style="inset: {:.2%} {:.2%} {:.2%} {:.2%}"></i>'.format(*inset) for inset in insets)
    focus = (boxes[0][1] + boxes[0][3]) / 2 / height if boxes else 0
    looks = f'class="sheet{" doubtful" * is_doubtful}" style="--focus: {-focus:.2%}"'
    return f'<div class="frame"><div {looks}><img src="{url_of(picture)}" alt="The chosen page">{marks}</div></div>'


@lru_cache(1024)
def _large(file: Path, number: int, time: float | None) -> tuple[Path, float, float]:
    """Return a picture of a page or frame, and its width and height in the file's own units."""
    place: Row = {"page": number} if time is None else {"time": time}
    page = read_item(Item(place, images=(file,)), LARGE**2, with_text=True)
    picture, unit = Image.fromarray(page.rgb), page.text.points if page.text else page.reduction
    width, height = picture.width * unit, picture.height * unit
    return save(picture, file.with_name(f"{digest(place)}.jpg"), LARGE), width, height
