"""Searching the index that the page was started with, and adding folders to it."""

import shutil
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from secrets import token_hex

from vlm_pipeline.errors import InputError, VlmError
from vlm_pipeline.index import IndexReader, search_model
from vlm_pipeline.pool import Models
from vlm_pipeline.runs.executors.dispatch import Dispatcher
from vlm_pipeline.runs.export.index import update_index
from vlm_pipeline.runs.options import RunnerOptions
from vlm_pipeline.runs.run import Run, RunProgress
from vlm_pipeline.samples import SAMPLES
from vlm_pipeline.storage.paths import as_path, expand_home
from vlm_pipeline.tasks.base import Row
from vlm_pipeline.tasks.search.index_file import IndexFile
from vlm_pipeline.ui.web import pictures
from vlm_pipeline.ui.web.jobs import BackgroundJob
from vlm_pipeline.ui.web.visitors import CLOSING_SECONDS, Visitor, Work
from vlm_pipeline.ui.web.wording import for_page, label_of

HITS = 24
MAX_FAILURES_SHOWN = 5
SAMPLE_NAMES = ("astronaut.png", "chart.png", "chelsea.png", "coffee.png", "invoice.pdf", "receipt.png", "rocket.jpg")


class SearchWork(Work):
    """`data` has the `hits`, and what they were found `for`. A visitor gets only files that are among their hits."""

    name = "search"

    def __init__(self, visitor: Visitor) -> None:
        super().__init__(visitor)
        self.indexing: BackgroundJob | None = None
        self.progress: RunProgress | None = None

    @property
    def is_indexing(self) -> bool:
        return self.indexing is not None and self.indexing.is_running

    @property
    def is_busy(self) -> bool:
        return super().is_busy or self.is_indexing

    def find(self, text: str, like: Row | None = None) -> None:
        """Search for words, or for what is like the `path` and `page` of a hit or an upload."""
        index = self.visitor.host.index
        if index is None or not index.exists():
            raise InputError("There is no index to search yet. Add a folder to it first.")
        self._start(index, text, like, fill=False)

    def try_samples(self, text: str) -> None:
        """The samples get an index of their own, so that they stay out of the owner's."""
        self.visitor.save()
        self._start(self.visitor.folder / "samples.sqlite", text, None, fill=True)

    def find_similar(self, id: str) -> None:
        index = self.visitor.folder / "samples.sqlite" if self.data.get("in_samples") else self.visitor.host.index
        if index:
            self._start(index, "", self.hit(id), fill=False)

    def hit(self, id: str) -> Row:
        hit: Row | None = next((hit for hit in self.data.get("hits", ()) if hit["id"] == id), None)
        if hit is None:
            raise InputError("That picture is no longer among the results. Search again.")
        return hit

    def original(self, id: str) -> Path:
        """Return a copy of a hit's file under an address of its own, which goes with the hits."""
        source = Path(as_path(self.hit(id)["path"]))
        copy = self.visitor.new_path(source.name)
        self.data["folders"].append(self.visitor.stored_name(copy))
        try:
            return Path(shutil.copyfile(source, copy))
        except OSError as error:
            raise InputError(f"Cannot open {source}: {error.strerror}. Index its folder again.") from error

    def add_folder(self, folder: str) -> None:
        index = self.visitor.host.index
        if index is None or not expand_home(folder.strip()).is_absolute():
            raise InputError("Give a folder's whole path on this machine, such as ~/Pictures.")

        def work(job: BackgroundJob) -> None:
            self.data["indexed"] = self._update(index, [expand_home(folder.strip())], job)
            self.visitor.save()

        if not self.is_indexing:
            self.data["indexed"] = ""
            self.indexing = BackgroundJob(work)

    def stop(self) -> None:
        if self.indexing:
            self.indexing.stop()

    def close(self) -> None:
        self.stop()
        super().close()
        if self.indexing:
            self.indexing.finished.wait(CLOSING_SECONDS)

    @contextmanager
    def _models(self, file: IndexFile, job: BackgroundJob) -> Iterator[Models]:
        """Load the index's model before anything else needs it, so that its download is shown and can be stopped."""
        host = self.visitor.host
        options = search_model(file, None, host.options(host.default).for_search())
        with job.lease(host.pool, options, "") as models:
            models.embedder(options.model)
            yield models

    def _update(self, index: Path, paths: list[Path], job: BackgroundJob) -> str:
        failures: list[str] = []

        def follow(run: Run) -> None:
            self.progress = run.progress
            job.on_stop(run.cancel)
            failures.extend(for_page(outcome.row["error"]) for outcome in run if "error" in outcome.row)

        self.progress = None
        with closing(IndexFile(index, create=True)) as file, self._models(file, job) as models:
            executor = Dispatcher(models.options, RunnerOptions(), self.visitor.host.pool)
            counts = update_index(file, paths, models.options.model, executor, follow)
        summary = ", ".join(f"{count:,} {kind}" for kind, count in (+counts).items()) or "Nothing was indexed"
        return " ".join([*["Stopped."] * job.cancel.is_set(), f"{summary}.", *failures[:MAX_FAILURES_SHOWN]])

    def _start(self, index: Path, text: str, like: Row | None, fill: bool) -> None:
        def work(job: BackgroundJob) -> None:
            if fill:
                self._update(index, [SAMPLES / name for name in SAMPLE_NAMES], job)
            picture = pictures.picture_of(Path(as_path(like["path"])), like) if like else None
            # It is opened for each search, because the file may have been replaced.
            reader = IndexReader(index, self.visitor.host.options(self.visitor.host.default))
            with closing(IndexFile(index)) as file, self._models(file, job) as models, closing(reader):
                hits: list[Row] = [dict(hit) for hit in reader.search(models, text, picture, HITS)]
            blank = self.visitor.new_path("missing.jpg")
            pictures.save(pictures.placeholder(), blank, pictures.SMALL)
            for hit in hits:
                hit |= {"id": token_hex(8), "picture": self.visitor.stored_name(blank)}
                with suppress(VlmError, OSError):
                    found = pictures.thumbnail(Path(as_path(str(hit["path"]))), hit, blank.parent)
                    hit["picture"] = self.visitor.stored_name(found)
            for old in self.data.get("folders", ()):
                self.visitor.discard(old)
            query = f"pictures like {label_of(like | {'path': Path(like['path']).name})}" if like else f"“{text}”"
            self.data |= {
                "hits": hits,
                "for": query,
                "folders": [self.visitor.stored_name(blank)],
                "chosen": 0,
                "words": text,
                "in_samples": index != self.visitor.host.index,
            }
            self.visitor.save()

        self.job = BackgroundJob(work, self.job)
