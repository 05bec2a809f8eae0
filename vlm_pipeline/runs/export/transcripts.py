"""Documents that were read: on stdout, or a file for each."""

import json
import os
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path, PurePath

from vlm_pipeline.errors import InputError
from vlm_pipeline.images.sources import is_url
from vlm_pipeline.runs.export.base import Output
from vlm_pipeline.runs.export.stamps import stamp_of
from vlm_pipeline.runs.state import RunSettings
from vlm_pipeline.storage.atomic import claimed, replacing, writing
from vlm_pipeline.storage.cache import digest
from vlm_pipeline.storage.paths import as_path, common_folder, folded, same_file
from vlm_pipeline.tasks.base import InputOrder, Item, Outcome, Row, Spool, Task, encode_row, failure
from vlm_pipeline.tasks.read.transcript import SUFFIXES, Format, Transcript, page_markdown, page_of

STATE_FOLDER = ".vlm-read"
FORMAT_VERSION = 1


class PrintedTranscripts(Output):
    """Markdown comes page by page, and the other formats document by document."""

    def __init__(self, format: Format) -> None:
        self._format, self._order = format, InputOrder()
        self._rows: list[Row] = []
        self._gap = ""

    def check(self, items: Spool, protected: Sequence[Path]) -> None:
        self._counts = Counter(item.fields["path"] for item in items)

    def write(self, outcome: Outcome) -> None:
        for row in (each.row for each in self._order.add(outcome)):
            self._rows.append(row)
            if self._format == "markdown":
                if len(self._counts) > 1 and len(self._rows) == 1:
                    self._print(f"<!-- {json.dumps(row['path'], ensure_ascii=False).replace('>', '%3E')} -->\n", "\n")
                self._print(
                    "" if _is_unreadable([row]) and self._counts[row["path"]] == 1 else page_markdown(page_of(row)),
                    "\n",
                )
            if len(self._rows) == self._counts[row["path"]]:
                if self._format != "markdown" and not _is_unreadable(self._rows):
                    self._print(getattr(Transcript.of(row["path"], self._rows), self._format))
                self._rows = []

    def _print(self, text: str, gap: str = "") -> None:
        with writing("the text to stdout", "Free some space where it leads"):
            sys.stdout.buffer.write(_encoded(text and self._gap + text))
            sys.stdout.buffer.flush()
        self._gap = gap if text else self._gap


class TranscriptFiles(Output):
    """Each page is stored as it finishes, so a later run resumes, or writes another format, without the model."""

    def __init__(self, folder: Path, format: Format, overwrite: bool, note: Callable[[str], None]) -> None:
        self.incomplete = 0  # pages with problems, among those that an earlier run read
        self._folder, self._format, self._overwrite, self._note = folder, format, overwrite, note
        self._state = folder / STATE_FOLDER
        self._documents: dict[str, _TranscriptFile] = {}
        self._pages: list[tuple[_TranscriptFile, int]] = []

    def check(self, items: Spool, protected: Sequence[Path]) -> None:
        if self._folder.exists() and not self._folder.is_dir():
            raise InputError(f"{self._folder} is a file. Name a folder as [[output_dir]].")

    @contextmanager
    def open(self, task: Task, items: Spool, settings: RunSettings) -> Iterator[None]:
        sources = {item.fields["path"]: item.images[0] for item in items}
        with claimed(self._state, self._folder):
            for path, name in _names(sources).items():
                target = self._folder / (name + SUFFIXES[self._format])
                key = digest(stamp_of([sources[path]]), sorted(settings.items()))
                self._documents[path] = _TranscriptFile(path, sources[path], target, self._state / digest(name), key)
            for item in items:
                document, page = self._documents[item.fields["path"]], item.fields.get("page", 1)
                self._pages.append((document, page))
                document.pages.append(page)
                if (row := None if self._overwrite else document.stored(page)) is None:
                    document.missing.add(page)
                else:
                    self.incomplete += bool(row["problems"])
            for document in self._documents.values():
                self._begin(document)
            yield

    def has(self, place: int) -> bool:
        document, page = self._pages[place]
        return page not in document.missing

    def settle(self, item: Item) -> Item:
        refusal = self._documents[item.fields["path"]].refusal
        return item._replace(result=failure(refusal)) if refusal else item

    def write(self, outcome: Outcome) -> None:
        document, page = self._pages[outcome.place]
        if document.refusal:
            return
        document.store(page, outcome.row)
        if not document.missing:
            document.write(self._format)

    def _begin(self, document: "_TranscriptFile") -> None:
        is_foreign = not self._overwrite and document.is_foreign()
        if is_foreign and not document.missing and document.was_written():
            self._note(f"{document.target} was edited, so it is kept. [[overwrite]] replaces it.")
        elif is_foreign:
            document.missing = set(document.pages)
            document.refusal = (
                f"{document.target} exists, and holds other text. Choose another [[output_dir]], or add [[overwrite]]."
            )
        else:
            if document.would_lose_pages():
                self._note(f"{document.target} now has only the chosen [[pages]]. Leave that out to get all back.")
            if not document.missing:
                document.write(self._format)


class _TranscriptFile:
    def __init__(self, path: str, source: str, target: Path, state: Path, key: str) -> None:
        """`key` changes with the source and the settings."""
        self.target = target
        self.pages: list[int] = []
        self.missing: set[int] = set()
        self.refusal = ""
        self._path, self._source, self._state, self._key = path, source, state, key
        self._failed: dict[int, Row] = {}
        self._written = f"written{target.suffix}"

    def stored(self, page: int) -> Row | None:
        record = self._read(str(page))
        return dict(record["row"]) if record.get("key") == self._key and not is_url(self._source) else None

    def store(self, page: int, row: Row) -> None:
        if "error" in row:
            self._failed[page] = row
        else:
            self._save(str(page), {"key": self._key, "row": row})
        self.missing.discard(page)

    def was_written(self) -> bool:
        return bool(self._read(self._written))

    def would_lose_pages(self) -> bool:
        return any(page not in self.pages and self.stored(page) for page in self._read(self._written).get("pages", ()))

    def is_foreign(self) -> bool:
        """Whether the target holds what somebody else wrote, or the text of another file that still exists."""
        if not self.target.is_file():
            return False
        record = self._read(self._written)
        source = Path(record.get("source", self._source))
        is_others = source.exists() and not same_file(source, self._source)
        return is_others or digest(self.target.read_bytes()) not in record.get("digests", ())

    def write(self, format: Format) -> None:
        rows = [self._failed.get(page) or self._read(str(page))["row"] for page in self.pages]
        if _is_unreadable(rows):
            return
        data = _encoded(getattr(Transcript.of(self._path, rows), format))
        if (earlier := self.target.read_bytes() if self.target.is_file() else None) == data and self.was_written():
            return
        # Both, since a kill may leave either.
        self._save(
            self._written, {"source": self._source, "pages": self.pages, "digests": [digest(data), digest(earlier)]}
        )
        with writing(self.target):
            self.target.parent.mkdir(parents=True, exist_ok=True)
        with replacing(self.target) as file:
            file.write(data)

    def _save(self, name: str, record: Row) -> None:
        with writing(self._state):
            self._state.mkdir(exist_ok=True)
        with replacing(self._state / f"{name}.json") as file:
            file.write(encode_row({"format_version": FORMAT_VERSION} | record))

    def _read(self, name: str) -> Row:
        """Empty if it is missing or damaged."""
        path, record = self._state / f"{name}.json", {}
        with suppress(OSError, ValueError, TypeError):
            record = dict(json.loads(path.read_bytes()))
        if (version := record.get("format_version", 0)) > FORMAT_VERSION:
            raise InputError(
                f"{path} has format version {version}, and this vlm reads up to {FORMAT_VERSION}. Upgrade vlm."
            )
        return record


def _names(sources: dict[str, str]) -> dict[str, str]:
    """Each file's stem. Files that share one keep their suffixes, and if need be their folders."""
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
    return names


def _below_drive(file: PurePath) -> PurePath:
    """C:\\scans\\a.pdf becomes C\\scans\\a.pdf."""
    return type(file)(file.drive.strip(":\\"), *file.parts[1:])


def _is_unreadable(rows: Sequence[Row]) -> bool:
    return all("error" in row for row in rows)


def _encoded(text: str) -> bytes:
    return text.encode("utf-8", "backslashreplace")
