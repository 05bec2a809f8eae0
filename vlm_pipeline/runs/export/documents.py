"""The pages of `vlm read`, as a file for each document or on stdout."""

import json
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePath

from vlm_pipeline.errors import InputError, notify
from vlm_pipeline.images.sources import is_url
from vlm_pipeline.runs.export.base import Exporter
from vlm_pipeline.runs.export.files import FileExporter, fitted
from vlm_pipeline.runs.export.stdout import print_bytes
from vlm_pipeline.runs.items import InputOrder, Items, Outcome, file_digest, stamp_of
from vlm_pipeline.runs.migration import adopt_pages
from vlm_pipeline.runs.state import RunState
from vlm_pipeline.runs.store import Store
from vlm_pipeline.storage.cache import digest
from vlm_pipeline.storage.paths import as_path, common_folder, folded, same_file
from vlm_pipeline.tasks.base import Item, Row, failure
from vlm_pipeline.tasks.read.running_heads import RunningHeads
from vlm_pipeline.tasks.read.transcript import SUFFIXES, Format, Transcript, page_markdown, page_of


class TranscriptFiles(FileExporter):
    """Writes FOLDER/NAME.md, or another format, as soon as all of a document's pages have come."""

    def __init__(self, folder: Path, format: Format) -> None:
        super().__init__()
        self.incomplete = 0  # Pages with problems, among those that an earlier run read.
        self._folder, self._format = folder, format
        self._rows: dict[str, dict[int, Outcome]] = defaultdict(dict)
        self.identity = lambda row: (self._names[row["path"]], row.get("page", 1), row.get("start"))

    def check(self, items: Items, protected: Sequence[Path]) -> None:
        if self._folder.exists() and not self._folder.is_dir():
            raise InputError(f"{self._folder} is a file. Name a folder as [[output_dir]].")
        self._sources = {item.fields["path"]: str(item.images[0]) for item in items}
        self._stamps = {path: stamp_of([source]) for path, source in self._sources.items()}
        self._counts = Counter(item.fields["path"] for item in items)
        self._names = _names(self._sources)

    def open_store(self) -> Store:
        return Store(self._folder / ".vlm-read", self._folder)

    def restore(self, state: RunState) -> None:
        adopt_pages(state, self._names, self._sources)

    def record_name(self, path: Path) -> str:
        return path.relative_to(self._folder).as_posix()

    @contextmanager
    def open(self, state: RunState) -> Iterator[None]:
        self._state = state
        state.keeps_failures = state.store is not self.store
        for place, item in enumerate(state.items):
            if is_url(item.images[0]):  # There is no telling whether it has changed.
                state.done[place] = False
        if state.changed_setting and not state.overwrite:
            notify(f"Some files are done again, since they were made with {state.changed_setting}.")
        yield

    def known_result(self, item: Item) -> Row | None:
        path = item.fields["path"]
        found, record = self.inspect(self._target(path))
        if found and not self._state.overwrite and not self._is_of(path, record):
            return failure(self._refusal(path))
        return None

    def write(self, outcome: Outcome) -> None:
        path = outcome.row["path"]
        self.incomplete += outcome.is_stored and bool(outcome.row["problems"])
        self._rows[path][outcome.place] = outcome
        if len(self._rows[path]) == self._counts[path]:
            self._write_document(path, [each for _, each in sorted(self._rows.pop(path).items())])

    def _write_document(self, path: str, outcomes: list[Outcome]) -> None:
        rows, source, target = [each.row for each in outcomes], self._sources[path], self._target(path)
        if all("error" in row for row in rows):
            return
        if stamp_of([source]) != self._stamps[path]:
            self.fail(f"{path} changed while it was being read, so {target} was not written.")
            return
        is_new = not all(each.is_stored for each in outcomes)
        before = self.inspect(target)[1] or {}
        is_known = before.get("stamp") == self._stamps[path] and before.get("source") == source
        content = before["content"] if is_known else file_digest(source)
        record = {"source": source, "stamp": self._stamps[path], "content": content, "rows": len(rows)}

        def may_replace(before: Row | None) -> bool:
            is_due = self._state.overwrite and (is_new or self.predates_overwrite(target))
            return is_due or self._is_of(path, before)

        if self.put(target, getattr(Transcript.of(path, rows), self._format), record, may_replace):
            if before.get("content") == content and before["rows"] > len(rows):
                notify(f"{target} now has only the chosen [[pages]]. Leave that out to get all back.")
        elif not is_new and not before and self.store.fact(self.record_name(target)):
            notify(f"{target} was edited, so it is kept. [[overwrite]] replaces it.")
        elif not any("error" in row for row in rows):
            self.fail(self._refusal(path))

    def _is_of(self, path: str, record: Row | None) -> bool:
        """Whether a file that vlm wrote holds this source's text, and not that of another with the same name."""
        source = self._sources[path]
        if record is None:
            return False
        if record["source"] == source or same_file(record["source"], source):
            return True
        return record["content"] is not None and record["content"] == file_digest(source)

    def _target(self, path: str) -> Path:
        name = self._folder / self._names[path]
        return name.with_name(fitted(name.name, SUFFIXES[self._format]))

    def _refusal(self, path: str) -> str:
        return (
            f"{self._target(path)} exists, and holds other text. Choose another [[output_dir]], or add [[overwrite]]."
        )


class PrintedTranscripts(Exporter):
    """The pages of `vlm read` on stdout: Markdown page by page, and the other formats document by document."""

    def __init__(self, format: Format) -> None:
        self._format, self._order = format, InputOrder()
        self._rows: list[Row] = []
        self._heads = RunningHeads()
        self._gap = ""

    def check(self, items: Items, protected: Sequence[Path]) -> None:
        self._counts = Counter(item.fields["path"] for item in items)

    def write(self, outcome: Outcome) -> None:
        for row in self._order.add(outcome):
            self._rows.append(row)
            path = row["path"]
            if self._format == "markdown":
                if len(self._counts) > 1 and len(self._rows) == 1:
                    self._print(f"<!-- {json.dumps(path, ensure_ascii=False).replace('>', '%3E')} -->\n", "\n")
                if "error" not in row or self._counts[path] > 1:
                    self._print(page_markdown(page_of(row), self._heads), "\n")
            if len(self._rows) == self._counts[path]:
                if self._format != "markdown" and not all("error" in each for each in self._rows):
                    self._print(getattr(Transcript.of(path, self._rows), self._format))
                self._rows, self._heads = [], RunningHeads()

    def _print(self, text: str, gap: str = "") -> None:
        if text:
            print_bytes([(self._gap + text).encode("utf-8", "backslashreplace")])
            self._gap = gap


def _names(sources: dict[str, str]) -> dict[str, str]:
    """Name each file by its stem. Files that share one keep their suffixes, and if need be their folders."""
    by_stem: dict[str, list[str]] = defaultdict(list)
    files = {
        path: Path(as_path(path).partition("?")[0] if is_url(path) else os.path.normpath(source))
        for path, source in sources.items()
    }
    for path, file in files.items():
        by_stem[folded(file.stem)].append(path)
    names = {}
    for paths in by_stem.values():
        if len(paths) == 1:
            names[paths[0]] = files[paths[0]].stem
        elif any(map(is_url, paths)):
            names |= {path: f"{files[path].stem}-{digest(path)[:8]}" for path in paths}
        else:
            root = common_folder([files[path].parent for path in paths])
            names |= {path: str(files[path].relative_to(root) if root else _below_drive(files[path])) for path in paths}
    # Names can still clash, as those of a.pdf, a.PDF and a.pdf.pdf do.
    first: dict[str, str] = {}
    return {
        path: name if first.setdefault(folded(name), path) == path else f"{name}-{digest(files[path].name)[:8]}"
        for path, name in names.items()
    }


def _below_drive(file: PurePath) -> PurePath:
    """Turn C:\\scans\\a.pdf into C\\scans\\a.pdf."""
    return type(file)(file.drive.strip(":\\"), *file.parts[1:])
