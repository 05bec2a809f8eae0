"""Captions and keywords in XMP sidecars, where photo programs look for them. What the owner wrote is never replaced."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from vlm_pipeline.errors import InputError, VlmError
from vlm_pipeline.images.sources import is_url
from vlm_pipeline.metadata.reading import read_embedded, read_sidecar
from vlm_pipeline.metadata.sidecar_names import PhotoFile, SidecarNames
from vlm_pipeline.metadata.xmp import ALT_TEXT, DESCRIPTION, SUBJECT, Xmp, storable
from vlm_pipeline.runs.export.base import Output
from vlm_pipeline.runs.state import RunSettings
from vlm_pipeline.storage.atomic import replacing
from vlm_pipeline.storage.cache import digest
from vlm_pipeline.storage.paths import as_path
from vlm_pipeline.tasks.base import Item, Outcome, Row, Spool, Task

# The fields of a schema that have a place.
_PLACES = {
    "caption": DESCRIPTION,
    "description": DESCRIPTION,
    "alt_text": ALT_TEXT,
    "keywords": SUBJECT,
    "tags": SUBJECT,
}
_HIERARCHIES = {"lr:hierarchicalSubject": ("Bag", "|"), "digiKam:TagsList": ("Seq", "/")}
# Of each thing that vlm wrote, the property and a digest: only these may be replaced. And a digest of each run.
_WRITTEN, _RUNS = "vlm:Written", "vlm:Runs"
_DECIDING = ("model", "style", "prompt", "system", "prefix", "suffix", "keywords", "schema", "choices")


class XmpSidecars(Output):
    def __init__(self, overwrite: bool, note: Callable[[str], None], is_alone: bool) -> None:
        """If it `is_alone`, it also says what is done. Otherwise another output needs every row."""
        self._overwrite, self._note, self._is_alone = overwrite, note, is_alone
        self._unwritten = self._spared = 0

    def check(self, items: Spool, protected: Sequence[Path]) -> None:
        folders = set()
        for item in items:
            if is_url(path := item.fields["path"]):
                raise InputError(f"{path} is a URL, so it has no place for a sidecar. Download it, or drop [[xmp]].")
            folders.add(os.path.dirname(as_path(path)))  # noqa: PTH120
        self._names = SidecarNames(folders)

    @contextmanager
    def open(self, task: Task, items: Spool, settings: RunSettings) -> Iterator[None]:
        if (schema := settings["schema"]) and not _PLACES.keys() & schema.get("properties", {}).keys():
            raise InputError(f"[[xmp]] has a place for the fields {', '.join(_PLACES)}. Put one in the schema.")
        self._place = {"alt-text": ALT_TEXT, "tags": SUBJECT}.get(settings["style"], DESCRIPTION)
        self._run = digest([settings[name] for name in _DECIDING])
        yield

    def settle(self, item: Item) -> Item:
        if self._is_alone and not self._overwrite:
            with suppress(InputError):
                files = self._names.files(as_path(item.fields["path"]))
                if all(file.sidecars and self._run in read_sidecar(file.sidecars[0]).texts(_RUNS) for file in files):
                    return item._replace(result={"kept": True})
        return item

    def write(self, outcome: Outcome) -> None:
        """A document's sidecar describes its first page."""
        if "caption" not in (row := outcome.row) or row.get("page", 1) != 1:
            return
        for file in self._names.files(as_path(row["path"])):
            for sidecar in file.sidecars or [self._names.new_sidecar(file)]:
                try:
                    self._merge(file, sidecar, row)
                except VlmError as error:
                    self._note(error.template)
                    self._unwritten += 1

    def finish(self) -> None:
        if self._spared:
            self._note(f"Earlier captions that were kept: {self._spared:,}. [[overwrite]] replaces only vlm's own.")
        if self._unwritten:
            raise VlmError(f"XMP sidecars that could not be written: {self._unwritten:,}. Mend that and run again.")

    def _merge(self, file: PhotoFile, sidecar: str, row: Row) -> None:
        xmp = read_sidecar(sidecar) if file.sidecars else Xmp()
        if self._run in xmp.texts(_RUNS) and not self._overwrite:
            return
        # Programs prefer a sidecar, so it must not hide what the photo itself says.
        inside, written, (texts, keywords) = read_embedded(file.path).xmp, set(xmp.texts(_WRITTEN)), self._contents(row)
        for name, text in texts.items():
            before = xmp.texts(name) or inside.texts(name)
            if before and not (self._overwrite and _mark(name, before[0]) in written):
                self._spared += 1
                continue
            xmp.set_text(name, text)
            xmp.add_items(_WRITTEN, "Bag", [_mark(name, storable(text))])
        flat = [each for each in xmp.texts(SUBJECT) or inside.texts(SUBJECT) if _mark(SUBJECT, each) not in written]
        paths = [
            each.split(joint)
            for name, (_, joint) in _HIERARCHIES.items()
            for each in xmp.texts(name) or inside.texts(name)
            if _mark(name, each) not in written
        ]
        owners = paths + [each.split("|") for each in flat if not any(each in path for path in paths)]
        for name, (kind, joint) in ({SUBJECT: ("Bag", "")} | _HIERARCHIES).items() if keywords else ():
            if self._overwrite:
                xmp.remove_items(name, [each for each in xmp.texts(name) if _mark(name, each) in written])
            if not xmp.texts(name):  # some programs read only the first of these lists that they find
                xmp.add_items(
                    name, kind, inside.texts(name) or (joint.join(path) if joint else path[-1] for path in owners)
                )
            added = xmp.add_items(name, kind, (joint.join(path) if joint else path[-1] for path in keywords))
            xmp.add_items(_WRITTEN, "Bag", [_mark(name, each) for each in added])
        xmp.add_items(_RUNS, "Bag", [self._run])
        with replacing(Path(sidecar).resolve()) as draft:
            draft.write(xmp.to_bytes())

    def _contents(self, row: Row) -> tuple[dict[str, str], list[list[str]]]:
        """Texts by property, and keywords with their parents."""
        fields = row.get("fields")
        values = (
            {_PLACES[name]: fields[name] for name in _PLACES if fields.get(name)}
            if fields
            else {self._place: row["caption"]}
        )
        tags = values.pop(SUBJECT, [])
        keywords = [
            [str(each).strip()]
            for each in (tags if isinstance(tags, list) else str(tags).split(","))
            if str(each).strip()
        ]
        keywords += [each.split("|") for each in row.get("keyword_paths") or row.get("keywords") or ()]
        return {name: str(text) for name, text in values.items()}, keywords


def _mark(name: str, text: str) -> str:
    return digest(name, text)
