"""What every tab of the page provides."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import ClassVar

from vlm_pipeline.errors import InputError
from vlm_pipeline.pool import Models
from vlm_pipeline.ui.web.jobs import BackgroundJob, VisitorPipeline
from vlm_pipeline.ui.web.models import ModelHost
from vlm_pipeline.ui.web.settings import PageSettings, SettingsForm
from vlm_pipeline.ui.web.uploads import Upload


class Tab(ABC):
    """One visitor's. A button with data-action="chat.retry" calls `on_retry`, and `NAME.html` draws the tab."""

    name: ClassVar[str]
    title: ClassVar[str]
    panes: ClassVar[tuple[str, ...]] = ("state",)  # the template's macros that are drawn again as it changes
    values: ClassVar[Mapping[str, str]] = {}  # its own controls, as they start

    def __init__(self, host: ModelHost, form: SettingsForm, typed: Mapping[str, str]) -> None:
        """`typed` is what all of the visitor's controls hold, at any time."""
        self.error: str | None = None  # of the last action
        self.host, self.typed, self._form = host, typed, form
        self.id = secrets.token_hex(16)

    @property
    @abstractmethod
    def is_busy(self) -> bool: ...

    @property
    @abstractmethod
    def is_empty(self) -> bool: ...

    @abstractmethod
    def add(self, upload: Upload) -> None: ...

    @abstractmethod
    def on_stop(self) -> None: ...

    def download(self, kind: str) -> tuple[str, bytes]:
        """A file's name and contents."""
        raise InputError("There is nothing to download.")

    def picture(self, name: str) -> bytes:
        """A JPEG of something that is no upload."""
        raise InputError("There is no such picture.")

    def settings(self) -> PageSettings:
        return self._form.read(self.typed)

    @contextmanager
    def models(self, name: str, job: BackgroundJob) -> Iterator[Models]:
        with self.host.use(name, job.cancel) as models:
            models.pipeline = VisitorPipeline(models.pipeline, job, self.id.encode())
            yield models
