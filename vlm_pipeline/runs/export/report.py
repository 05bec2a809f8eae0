"""A contact sheet: one HTML file of thumbnails and captions."""

import base64
import io
from collections.abc import Sequence
from html import escape
from pathlib import Path

from PIL import Image

from vlm_pipeline.errors import InputError
from vlm_pipeline.runs.export.base import Exporter
from vlm_pipeline.runs.items import Items, Outcome
from vlm_pipeline.runs.rows import place_of
from vlm_pipeline.storage.atomic import replacing
from vlm_pipeline.storage.paths import as_path
from vlm_pipeline.tasks.base import Item, Row, read_item

MAX_REPORT_ROWS = 2000  # about 25 MB, which a browser still opens quickly
THUMBNAIL_EDGE = 256

_SIGNATURE = '<!doctype html>\n<meta charset="utf-8">\n<meta name="generator" content="vlm">\n'
_HEAD = """<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width">
<title>Captions</title>
<style>
:root { color-scheme: light dark; font: 15px/1.4 system-ui, sans-serif }
main { display: grid; gap: 24px; grid-template-columns: repeat(auto-fill, minmax(256px, 1fr)) }
figure { margin: 0; overflow-wrap: anywhere }
img { width: 100%; height: 200px; object-fit: contain; background: #8882 }
p { margin: 4px 0; white-space: pre-wrap }
small { opacity: .7 }
.error { color: #d33 }
</style>
"""


class Report(Exporter):
    def __init__(self, path: Path, overwrite: bool) -> None:
        self._path, self._overwrite, self.files = path, overwrite, (path,)
        self._rows: dict[int, Row] = {}

    def check(self, items: Items, protected: Sequence[Path]) -> None:
        path, self._total = self._path, len(items)
        if path.suffix.lower() not in (".html", ".htm") or not path.parent.is_dir() or path.is_dir():
            raise InputError(f"Cannot write the report {path}. Give an .html file in a folder that exists.")
        if path.resolve() in map(Path.resolve, protected):
            raise InputError(f"{path} is both the report and another file of this run. Give two files.")
        if path.exists() and not self._overwrite:
            with path.open("rb") as file:
                if file.read(len(_SIGNATURE)) not in (b"", _SIGNATURE.encode()):
                    raise InputError(f"{path} exists and is not a report of vlm's. Choose another [[report]].")

    def write(self, outcome: Outcome) -> None:
        if outcome.place < MAX_REPORT_ROWS:
            self._rows[outcome.place] = outcome.row

    def finish(self) -> None:
        is_cut = self._total > MAX_REPORT_ROWS
        heading = f"The first {MAX_REPORT_ROWS:,} of {self._total:,} captions" if is_cut else "Captions"
        with replacing(self._path) as file:
            file.write(f"{_SIGNATURE}{_HEAD}<h1>{heading}</h1>\n<main>\n".encode())
            file.writelines(_figure(row).encode("utf-8", "backslashreplace") for _, row in sorted(self._rows.items()))
            file.write(b"</main>\n")


def _figure(row: Row) -> str:
    kind = "error" if "error" in row else "caption"
    name = row["path"] + place_of(row)
    if isinstance(row.get("confidence"), int | float):  # A person may have typed over it.
        name += f" · confidence {row['confidence']:.2f}{' · REVIEW' if row.get('review') else ''}"
    text = f'<p class="{kind}">{escape(str(row.get(kind, "")))}</p><small>{escape(name)}</small>'
    return f"<figure>{_thumbnail(row)}<figcaption>{text}</figcaption></figure>\n"


def _thumbnail(row: Row) -> str:
    item = Item({"page": 1} | row, images=(as_path(row["path"]),))
    try:
        image = Image.fromarray(read_item(item, 4 * THUMBNAIL_EDGE**2).rgb)
    except InputError:
        return ""
    image.thumbnail((THUMBNAIL_EDGE, THUMBNAIL_EDGE))
    image.save(jpeg := io.BytesIO(), "JPEG")
    return f'<img alt="" src="data:image/jpeg;base64,{base64.b64encode(jpeg.getvalue()).decode()}">'
