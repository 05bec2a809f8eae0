"""A tab that runs a task over files: files and settings on one side, and the review on the other."""

import io
import shutil
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path, PureWindowsPath
from typing import Any, ClassVar, NamedTuple
from zipfile import ZIP_DEFLATED, ZipFile

import gradio as gr

from vlm_pipeline.errors import InputError, VlmError
from vlm_pipeline.pool import Models
from vlm_pipeline.runs.executors.local import LocalExecutor
from vlm_pipeline.runs.export.tables import TABLE_FORMATS
from vlm_pipeline.runs.inputs.pages import file_items
from vlm_pipeline.runs.rows import encode_row, flat_row, place_of
from vlm_pipeline.runs.run import Run
from vlm_pipeline.runs.settings import named_model_settings
from vlm_pipeline.samples import SAMPLES
from vlm_pipeline.tasks.base import Item, Row, Task
from vlm_pipeline.tasks.options import SceneOptions
from vlm_pipeline.ui.web.settings import Typed, as_control, explain, keywords_of
from vlm_pipeline.ui.web.tabs.base import QUIET, Tab, View, invitation, lines, panel, status
from vlm_pipeline.ui.web.visitors import Work

MAX_FILES = 1000


class Listed(NamedTuple):
    """A file, page or scene, with its result under the latest settings if it has one."""

    label: str
    file: Path
    row: Row  # Only the item's own fields, until it is done.
    entry: int = 0  # Its id in the store, if it is done or has failed.
    is_edited: bool = False

    @property
    def is_done(self) -> bool:
        return bool(self.entry) and "error" not in self.row

    @property
    def state(self) -> str:
        """Why it is not done, if it is not."""
        return str(self.row.get("error", "")) if self.entry else "Waiting"


Place = tuple[Listed, str]  # What can be chosen for review: an item, and one of its fields or "".


class RunTab(Tab):
    """Results and corrections are in the work's store.

    Its `data` has the `files` by name, the `items` of each, the labels that were `removed`, the latest `run`, and the
    label and field that are `chosen`.
    """

    task: type[Task]
    accepts: str  # The files that it takes, in words.
    welcome: str  # What the empty tab says.
    examples: tuple[str, ...]
    formats: ClassVar[dict[str, str]]  # The label of each download.
    columns: ClassVar[dict[str, str]]  # The width of each. The first holds the label.
    editing: Sequence[Any] = ()  # The inputs of `correct`, if results can be corrected.

    @abstractmethod
    def doubt(self, item: Listed, field: str) -> str:
        """Say why someone should look at this, if they should."""

    @abstractmethod
    def cells(self, work: Work, item: Listed, field: str) -> list[str]:
        """Return a row of the table, after its label."""

    @abstractmethod
    def review(self, item: Listed, field: str) -> View:
        """Return what shows the chosen place."""

    @abstractmethod
    def export(self, items: list[Listed], kind: str) -> tuple[str, bytes]:
        """Return the name and the content of a download."""

    def items_of(self, file: Path, keywords: dict[str, Any]) -> list[Item]:
        return file_items(file, keywords.get("pages"), SceneOptions.of(keywords) if "every" in self.controls else None)

    def places(self, items: list[Listed]) -> list[Place]:
        return [(item, "") for item in items]

    def on_result(self, file: Path, row: Row) -> None:
        """Do in the background what showing a new result needs."""

    def edit(self, work: Work, item: Listed, field: str, text: str) -> None:
        """Keep a correction."""

    def build_details(self) -> None:
        """Make the editor. Corrections are typed outside the table, where no new result can move them."""
        self.editor = gr.Textbox(max_lines=6, interactive=True, submit_btn="Keep", elem_classes="editor")
        self.editing = [self.label, self.field, self.editor, self.shown]
        self.on([self.editor.focus], self.stay, self.editing[:2], **QUIET)
        self.on([self.editor.blur], self.correct, self.editing, trigger_mode="multiple")
        self.on([self.editor.submit], self.keep, self.editing[:3])

    def build(self) -> None:
        # The item and field that this browser shows, and the text that their editor began with.
        # They stand outside the columns, since showing a column would show them too.
        self.label, self.field, self.shown = (gr.Textbox(visible="hidden") for _ in range(3))
        with gr.Row():
            with gr.Column(scale=1, min_width=260):
                self.files = gr.File(label=self.accepts, file_count="multiple", height=140, elem_classes="drop")
                with gr.Row():
                    self.start_button = gr.Button(self.title, variant="primary", min_width=0)
                    self.stop_button = gr.Button("Stop", min_width=0)
                self.build_settings()
            with gr.Column(scale=4, min_width=320):
                self.status = panel()
                self.empty, example = invitation(self.welcome)
                with gr.Row(visible=False, elem_classes="actions") as self.actions:
                    downloads = {kind: gr.Button(f"↓ {text}", size="md") for kind, text in self.formats.items()}
                    previous = gr.Button("Previous", size="md", elem_classes="apart")  # A table tells of no arrow key.
                    following, remove = gr.Button("Next", size="md"), gr.Button("Remove this one", size="md")
                    self.put_back_button = gr.Button("Put back", size="md")
                    clear = gr.Button("Clear", size="md", elem_classes="clears")
                with gr.Row(visible=False) as self.results:
                    self._build_review()
        self.on([self.files.upload], self.upload, [self.files], [self.files], preprocess=False, trigger_mode="multiple")
        self.on([self.start_button.click], self.start)
        self.on([self.stop_button.click], Work.stop)
        self.on([example.click], self.try_example)
        self.on([previous.click], partial(self.move, -1), is_quiet=True, trigger_mode="multiple")
        self.on([following.click], partial(self.move, 1), is_quiet=True, trigger_mode="multiple")
        self.on([remove.click], lambda work, label: work.data["removed"].update({label: True}), [self.label])
        self.on([self.put_back_button.click], lambda work: work.data["removed"].clear())
        self.on([clear.click], Work.clear)
        for kind, button in downloads.items():
            self.offer_file(button, partial(self.download, kind), self.editing, "download: ''")

    def _build_review(self) -> None:
        with gr.Column(min_width=320):
            self.build_details()
            self.table = gr.Dataframe(
                headers=list(self.columns),
                column_widths=list(self.columns.values()),
                datatype=["html" if name == "Picture" else "str" for name in self.columns],
                type="array",
                interactive=False,
                wrap=True,
                buttons=[],
                max_height=400,
            )
        with gr.Column(elem_classes="page", min_width=280):
            gr.Checkbox(label="Enlarge", container=False, interactive=True)
            self.picture, self.notes = panel(), panel()
        self.on([self.table.select], lambda work, event: work.data.update(chosen=event.row_value[:2]), **QUIET)

    def view(self, work: Work) -> View:
        is_busy, items = work.is_busy, self.listed(work)
        done, waiting = sum(item.is_done for item in items), sum(not item.entry for item in items)
        failed, is_stopped = len(items) - done - waiting, waiting and work.data["run"] and not is_busy
        counts = f"{done:,} of {len(items):,} done" + f", {failed:,} failed" * bool(failed) + "."
        places = self.places(items)
        if is_busy:
            text = work.activity(f"Working. {counts}")
        elif waiting:
            text = f"{counts} “Continue” does the rest." if is_stopped else f"Press “{self.title}” to start."
        else:
            doubts = sum(bool(self.doubt(*place)) for place in places)
            text = counts * bool(items) + f" To check: {doubts:,}." * bool(doubts)
        can_start = bool(items) and not is_busy
        view = {
            self.status: status(work, text),
            self.start_button: gr.update(value="Continue" if is_stopped else self.title, interactive=can_start),
            self.stop_button: gr.update(interactive=is_busy),
            self.empty: gr.update(visible=not work.data["files"]),
            self.actions: gr.update(visible=bool(work.data["files"])),
            self.results: gr.update(visible=bool(items)),
            self.put_back_button: gr.update(interactive=bool(work.data["removed"])),
        }
        if not items:
            return view
        item, field = _chosen(work, places)
        rows = [[each.label, *self.cells(work, each, name)] for each, name in places]
        fills = ["problem" if "error" in each.row else "doubt" * bool(self.doubt(each, name)) for each, name in places]
        styles = [[f"background: var(--{fill}-fill)" * bool(fill)] * len(self.columns) for fill in fills]
        view[self.notes] = lines("note", *item.row.get("notes", ()))
        view[self.table] = {"headers": list(self.columns), "data": rows, "metadata": {"styling": styles}}
        return view | self.review(item, field) | {self.label: item.label, self.field: field}

    def restore(self, work: Work) -> View:
        if work.data["run"].get("is_open"):  # It is going on, or else the server stopped during it.
            with suppress(VlmError):
                self.start(work, work.data["run"]["typed"])
        return super().restore(work)

    def upload(self, work: Work, files: list[dict[str, str]] | None) -> View:
        """Gradio drops characters such as ! from a path, and a text file must be named as its picture is."""
        for file in files or ():
            self.add(work, file["path"], file.get("orig_name"))
        return {self.files: None}

    def try_example(self, work: Work, typed: Typed) -> None:
        for name in self.examples:
            self.add(work, shutil.copyfile(SAMPLES / name, work.visitor.new_path(name)))
        self.start(work, typed)

    def add(self, work: Work, file: str | Path, name: str | None = None) -> None:
        """A name that is taken gets a number, so that each row has its own."""
        files, given = work.data["files"], PureWindowsPath(name or file)  # It knows both kinds of slash.
        if len(files) >= MAX_FILES:
            raise InputError(f"A tab takes {MAX_FILES:,} files, so {given.name} and the rest were left out.")
        names = (f"{given.stem} ({number}){given.suffix}" if number > 1 else given.name for number in count(1))
        files[next(each for each in names if each not in files)] = work.visitor.stored_name(file)

    def start(self, work: Work, typed: Typed) -> None:
        """Do whatever has no result under these settings. Results of other settings are hidden from now on."""
        keywords = keywords_of(typed)
        task, model = self.task.of(keywords), self.site.model((self.defaults | keywords).get("model"))
        if work.is_busy or not work.data["files"]:
            return
        work.forget_lost_uploads()
        store = work.store
        store.remove(each.id for each in store.entries() if each.settings is None and not each.edit)  # Old failures.
        settings = store.settings_id(named_model_settings(model).with_task(task))
        latest = work.data["run"] = {"typed": dict(typed), "settings": settings, "is_open": True}

        def step(models: Models) -> None:
            run = Run(task, self._items(work, keywords), LocalExecutor(models), store=store)
            run.spelling = as_control
            work.on_stop(run.cancel)
            try:
                for outcome in run:
                    self.on_result(work.visitor.folder / work.data["files"][outcome.row["path"]], outcome.row)
            finally:
                latest["is_open"] = work.is_interrupted

        work.start(self.site.pool, model, step)

    def listed(self, work: Work) -> list[Listed]:
        """Return what the page shows, which is also what a download holds."""
        results, listed = _results(work) if work.data["run"] else {}, []
        for name, stored in list(work.data["files"].items()):
            for fields in work.data["items"].get(name, [{"path": name}]):
                label = name + place_of(fields)
                if label not in work.data["removed"] and name not in work.data["removed"]:
                    listed.append(Listed(label, work.visitor.folder / stored, *results.get(label, (fields, 0, False))))
        return listed

    def move(self, direction: int, work: Work, doubts_only: bool = False) -> None:
        """Choose the next or the previous place."""
        places = self.places(self.listed(work))
        at = places.index(_chosen(work, places)) if places else 0
        others = (places[at + 1 :] + places[:at])[::direction]
        wanted = ([item.label, field] for item, field in others if self.doubt(item, field) or not doubts_only)
        work.data["chosen"] = next(wanted, work.data["chosen"])

    def correct(self, work: Work, label: str, field: str, text: str, shown: str | None = None) -> None:
        """Text that is still as it was `shown` is not put over a newer result. A browser changes its line breaks."""
        item = next((item for item in self.listed(work) if item.label == label and item.is_done), None)
        if item and (shown is None or text.splitlines() != shown.splitlines()):
            self.edit(work, item, field, text)

    def stay(self, work: Work, label: str, field: str) -> None:
        """Until something is chosen the first row is shown, and a new result could take its place."""
        work.data["chosen"] = work.data["chosen"] or [label, field]

    def keep(self, work: Work, label: str, field: str, text: str) -> None:
        """Confirm or correct a value, and go on to the next doubtful one."""
        self.correct(work, label, field, text)
        work.data["chosen"] = [label, field]
        self.move(1, work, doubts_only=True)

    def download(self, kind: str, work: Work, *editing: str) -> Path:
        if editing:
            self.correct(work, *editing)
        items = self.listed(work)
        if not any(item.entry for item in items):
            raise InputError("There are no results yet.")
        name, content = self.export(items, kind)
        file = work.visitor.new_path(name)
        file.write_bytes(content)
        return file

    def _items(self, work: Work, keywords: dict[str, Any]) -> Iterator[Item]:
        for name, stored in list(work.data["files"].items()):
            found = [] if name in work.data["removed"] else self.items_of(work.visitor.folder / stored, keywords)
            items = [item._replace(fields=item.fields | {"path": name}) for item in found]
            work.data["items"][name] = [item.fields for item in items] or [{"path": name}]
            yield from (item for item in items if name + place_of(item.fields) not in work.data["removed"])


def _chosen(work: Work, places: list[Place]) -> Place:
    label, field = work.data["chosen"] or (None, None)
    return min(places, key=lambda place: (place[0].label != label, place[1] != field))


def _results(work: Work) -> dict[str, tuple[Row, int, bool]]:
    """Return the rows of the latest run's settings, and those that failed, each with its entry, by label."""
    stored = work.store.all_settings()
    latest = stored.get(work.data["run"]["settings"])
    current = {None, *(id for id, settings in stored.items() if latest and not settings.difference(latest))}
    results = {}
    for entry in (entry for entry in work.store.entries() if entry.settings in current):
        row = entry.row
        row |= {"error": explain(row["error"])} if "error" in row else {}
        row |= {"notes": list(map(explain, row["notes"]))} if "notes" in row else {}
        results[row["path"] + place_of(row)] = row, entry.id, bool(entry.edit)
    return results


def as_table(items: Iterable[Listed], kind: str) -> bytes:
    rows, file = [item.row for item in items if item.entry], io.BytesIO()
    if kind == "jsonl":
        return b"".join(map(encode_row, rows))
    TABLE_FORMATS[f".{kind}"].write(lambda: map(flat_row, rows), file)
    return file.getvalue()


def as_zip(files: Iterable[tuple[str, bytes]]) -> bytes:
    """a.jpg and a.png would share a.txt, so the later ones go in numbered folders."""
    uses, data = Counter[str](), io.BytesIO()
    with ZipFile(data, "w", ZIP_DEFLATED) as zipped:
        for name, content in files:
            uses[name.lower()] += 1
            zipped.writestr(f"{uses[name.lower()]}/{name}".removeprefix("1/"), content)
    return data.getvalue()
