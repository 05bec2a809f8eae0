"""Searches the index that the page was started with."""

import io
from pathlib import Path
from typing import ClassVar

from vlm_pipeline.errors import InputError
from vlm_pipeline.images.reading import read_page
from vlm_pipeline.storage.paths import as_path
from vlm_pipeline.tasks.search.queries import SearchHit
from vlm_pipeline.ui.web.jobs import BackgroundJob
from vlm_pipeline.ui.web.tabs.base import Tab
from vlm_pipeline.ui.web.uploads import Upload, cover, save_preview

HITS = 48
LARGE_PIXELS = 2_000_000


class SearchTab(Tab):
    """A visitor can fetch only the pictures among their own hits, and only by number."""

    name, title = "search", "Search"
    values: ClassVar = {"query": ""}

    like: Upload | None = None
    job: BackgroundJob | None = None
    hits: list[SearchHit] | None = None
    edition = 0  # of the hits, so that a browser's cache does not show earlier ones

    @property
    def is_busy(self) -> bool:
        return self.job is not None and self.job.is_running

    @property
    def is_empty(self) -> bool:
        return True

    def add(self, upload: Upload) -> None:
        upload.cover = upload.show(cover(upload.path))
        self.like = upload
        self.on_find(self.typed["query"])

    def on_find(self, text: str) -> None:
        if text.strip() or self.like:
            self._start(text, self.like)

    def on_similar(self, number: str) -> None:
        self.like = None
        self._start("", self._path(number))

    def on_remove(self, upload_id: str) -> None:
        self.like = None
        self.on_find(self.typed["query"])

    def on_stop(self) -> None:
        if self.job:
            self.job.stop()

    def picture(self, name: str) -> bytes:
        number, _, size = name.partition("-")
        path, page = self._path(number), (self.hits or [])[int(number)].get("page", 1)
        if size == "large":
            save_preview(read_page(path, page, LARGE_PIXELS).rgb, data := io.BytesIO(), 2048)
        else:
            save_preview(cover(path, page), data := io.BytesIO())
        return data.getvalue()

    def _path(self, number: str) -> Path:
        if not number.isdecimal() or int(number) >= len(self.hits or ()):
            raise InputError("That picture is no longer among the results. Search again.")
        return Path(as_path((self.hits or [])[int(number)]["path"]))

    def _start(self, text: str, like: Upload | Path | None) -> None:
        if (index := self.host.index) is None:
            raise InputError("The server shares no index with this page.")

        def find(job: BackgroundJob) -> None:
            if not job.cancel.is_set():  # or a later search has taken its place
                self.hits = index.search(text, like=like.path if isinstance(like, Upload) else like, limit=HITS)
                self.edition += 1

        self.on_stop()
        self.job = BackgroundJob(find, self.job)
