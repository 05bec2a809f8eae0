"""A run's captions and keywords as XMP sidecars, where photo programs look for them."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from vlm_pipeline.errors import InputError, VlmError, notify
from vlm_pipeline.metadata.library import SidecarLibrary
from vlm_pipeline.metadata.merge import Description
from vlm_pipeline.metadata.sidecar_names import Naming
from vlm_pipeline.metadata.xmp import ALT_TEXT, DESCRIPTION, SUBJECT
from vlm_pipeline.runs.export.base import Exporter
from vlm_pipeline.runs.export.files import open_store_of, picture_folders
from vlm_pipeline.runs.export.sidecars import absolute_identity
from vlm_pipeline.runs.items import Items, Outcome
from vlm_pipeline.runs.state import RunState
from vlm_pipeline.runs.store import Store
from vlm_pipeline.storage.cache import digest
from vlm_pipeline.storage.paths import as_path
from vlm_pipeline.tasks.base import Item, Row, failure

# The fields of a schema that have a place.
_PLACES = {
    "caption": DESCRIPTION,
    "description": DESCRIPTION,
    "alt_text": ALT_TEXT,
    "keywords": SUBJECT,
    "tags": SUBJECT,
}
# A digest of these settings stands in users' sidecars, so they cannot change.
_DECIDING = ("model", "style", "prompt", "system", "prefix", "suffix", "keywords", "schema", "choices")


class XmpSidecars(Exporter):
    """Hands each row to the sidecar library. A document's sidecar describes the first of its chosen pages."""

    identity = staticmethod(absolute_identity)

    def __init__(self, overwrite: bool, others: Sequence[Exporter], naming: Naming = "auto") -> None:
        """Without `others`, it also says what is done. Otherwise they need every row."""
        self._overwrite, self._naming = overwrite, naming
        self._is_alone = not others
        self.has_store = not any(each.has_store for each in others)
        self._first_pages: dict[str, int] = {}
        self._unwritten = self._spared = 0
        self._videos: set[str] = set()

    def check(self, items: Items, protected: Sequence[Path]) -> None:
        self._folders = picture_folders(items, "xmp")
        folders = set()
        for item in items:
            path = item.fields["path"]
            folders.add(os.path.dirname(as_path(path)))  # noqa: PTH120
            if "page" in item.fields:
                self._first_pages.setdefault(path, item.fields["page"])
        self._library = SidecarLibrary(folders, self._naming)

    def open_store(self) -> Store:
        return open_store_of(self._folders, "xmp")

    @contextmanager
    def open(self, state: RunState) -> Iterator[None]:
        settings = state.settings.values | state.settings.presentation
        state.keeps_failures &= not self.has_store
        if (schema := settings["schema"]) and not _PLACES.keys() & schema.get("properties", {}).keys():
            raise InputError(f"[[xmp]] has a place for the fields {', '.join(_PLACES)}. Put one in the schema.")
        self._place = {"alt-text": ALT_TEXT, "tags": SUBJECT}.get(settings["style"], DESCRIPTION)
        self._run = digest([settings[name] for name in _DECIDING])
        with self._library:
            yield

    def known_result(self, item: Item) -> Row | None:
        if self._is_alone and "start" in item.fields:
            return failure("An XMP sidecar has no place for a video's scenes. Use [[sidecar]] or [[output_file]].")
        if self._is_alone and not self._overwrite and self._library.has(as_path(item.fields["path"]), self._run):
            return {"kept": True}
        return None

    def write(self, outcome: Outcome) -> None:
        row = outcome.row
        if "start" in row:
            self._videos.add(row["path"])
            return
        if not ("caption" in row or row.get("kept")) or row.get("page") != self._first_pages.get(row["path"]):
            return
        description = self._description(row) if "caption" in row else None
        written = self._library.write(as_path(row["path"]), description, self._run, self._overwrite)
        for problem in dict.fromkeys(error.template for error in written.problems):
            notify(problem)
        self._unwritten += len(written.problems)
        self._spared += written.kept_caption

    def finish(self) -> None:
        if self._videos:
            notify(f"Videos, which get no XMP sidecar: {len(self._videos):,}.")
        if self._spared:
            notify(f"Earlier captions that were kept: {self._spared:,}. [[overwrite]] replaces only vlm's own.")
        if self._unwritten:
            raise VlmError(f"XMP sidecars that could not be written: {self._unwritten:,}. Mend that and run again.")

    def _description(self, row: Row) -> Description:
        fields = row.get("fields")
        values = (
            {_PLACES[name]: fields[name] for name in _PLACES if fields.get(name)}
            if fields
            else {self._place: row["caption"]}
        )
        tags = values.pop(SUBJECT, [])
        words = [str(each).strip() for each in (tags if isinstance(tags, list) else str(tags).split(","))]
        paths = [tuple(each.split("|")) for each in row.get("keyword_paths") or row.get("keywords") or ()]
        texts = {name: str(text) for name, text in values.items()}
        return Description(texts, [*((word,) for word in words if word), *paths])
