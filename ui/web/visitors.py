"""What the server holds for each browser, and when it lets go."""

import secrets
import shutil
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from pathlib import Path
from threading import Lock
from time import monotonic
from weakref import WeakValueDictionary

from vlm_pipeline.errors import VlmError
from vlm_pipeline.samples import SAMPLES
from vlm_pipeline.ui.web.jobs import BackgroundJob, explain
from vlm_pipeline.ui.web.models import ModelHost
from vlm_pipeline.ui.web.rendering import render
from vlm_pipeline.ui.web.settings import SettingsForm
from vlm_pipeline.ui.web.tabs.base import Tab
from vlm_pipeline.ui.web.tabs.captions import CaptionTab
from vlm_pipeline.ui.web.tabs.chat import EXAMPLES, ChatTab
from vlm_pipeline.ui.web.tabs.reading import ReadingTab
from vlm_pipeline.ui.web.tabs.search import SearchTab
from vlm_pipeline.ui.web.uploads import Upload

TABS: tuple[type[Tab], ...] = (ChatTab, CaptionTab, ReadingTab, SearchTab)
MAX_VISITORS = 64
MAX_VISITOR_BYTES = 4 << 30  # of files
KEPT_SECONDS = 3 * 24 * 3600  # after the page was last open
AWAY_SECONDS = 3600  # after this, a visitor may have to make room for another
REMEMBERED_OPERATIONS = 256


class Visitor:
    def __init__(self, host: ModelHost, form: SettingsForm, root: Path) -> None:
        self.token = secrets.token_urlsafe(32)
        self.epoch = secrets.token_hex(8)  # which the page's script may see, unlike the token
        self.seen = monotonic()
        self.values = {"tab": TABS[0].name, **form.initial, **{k: v for tab in TABS for k, v in tab.values.items()}}
        self.tabs = {tab.name: tab(host, form, self.values) for tab in TABS}
        self.uploads: WeakValueDictionary[str, Upload] = WeakValueDictionary()
        self._host, self._root, self._lock = host, root, Lock()
        self._done: deque[str] = deque(maxlen=REMEMBERED_OPERATIONS)
        self._loading: tuple[str, BackgroundJob] | None = None

    @property
    def is_busy(self) -> bool:
        return any(tab.is_busy for tab in self.tabs.values()) or bool(self._loading and self._loading[1].is_running)

    @property
    def is_empty(self) -> bool:
        return all(tab.is_empty for tab in self.tabs.values()) and not self.values["draft"]

    @property
    def free_bytes(self) -> int:
        return MAX_VISITOR_BYTES - sum(upload.size for upload in list(self.uploads.values()))

    def new_upload(self, name: str) -> Upload:
        upload = Upload(self._root, name)
        self.uploads[upload.id] = upload
        return upload

    def apply(self, operation: str, action: str, arguments: Sequence[str]) -> None:
        """Once, however often a browser that has lost its connection sends it."""
        name, _, verb = action.partition(".")
        if action == "set" and len(arguments) == 2 and arguments[0] in self.values:
            self.values[arguments[0]] = arguments[1]
        elif action == "chat.example" and (sample := "".join(arguments)) in EXAMPLES:
            self.attempt(operation, name, lambda: self._ask_example(sample))
        elif handler := getattr(self.tabs.get(name), f"on_{verb}", None):
            self.attempt(operation, name, lambda: handler(*arguments))

    def attempt(self, operation: str, tab: str, act: Callable[[], None], *, keeps_error: bool = False) -> None:
        with self._lock:
            if operation in self._done:
                return
            self._done.append(operation)
            earlier = self.tabs[tab].error if keeps_error else None
            try:
                act()
                self.tabs[tab].error = earlier
            except Exception as error:
                self.tabs[tab].error = " ".join(filter(None, (earlier and earlier[-1000:], explain(error))))

    def panes(self) -> dict[str, str]:
        """The parts of the page that change, by their elements' ids."""
        model = self.values["model"]
        with self._lock:
            if self._loading is None or self._loading[0] != model:
                if self._loading:
                    self._loading[1].stop()
                self._loading = model, BackgroundJob(lambda job: self._host.load(model, job.cancel))
            job = self._loading[1]
        status = self._host.status(model) if job.is_running else None
        panes = {"model-state": render("parts", "model_state", status=status, error=job.error)}
        for name, tab in self.tabs.items():
            panes |= {f"{name}-{pane}": render(name, pane, tab=tab) for pane in tab.panes}
        return panes

    def leave(self) -> None:
        for tab in self.tabs.values():
            tab.on_stop()
        if self._loading:
            self._loading[1].stop()
        for upload in list(self.uploads.values()):
            shutil.rmtree(upload.previews, ignore_errors=True)

    def _ask_example(self, sample: str) -> None:
        chat = self.tabs["chat"]
        if isinstance(chat, ChatTab) and not chat.turns:  # or it is the second of a double click
            shutil.copyfile(SAMPLES / sample, (upload := self.new_upload(sample)).path)
            waiting, chat.tray = chat.tray, ()
            chat.add(upload)
            chat.on_ask(EXAMPLES[sample])
            chat.tray = waiting


class Visitors:
    """By the token in each browser's cookie. A token is only ever one that was made here."""

    def __init__(self, host: ModelHost, form: SettingsForm, root: Path) -> None:
        self._host, self._form, self._root = host, form, root
        self._known: OrderedDict[str, Visitor] = OrderedDict()  # the longest silent first
        self._lock = Lock()

    def find(self, token: str | None) -> Visitor | None:
        with self._lock:
            self._expire()
            if visitor := self._known.get(token or ""):
                self._known.move_to_end(visitor.token)
                visitor.seen = monotonic()
            return visitor

    def admit(self) -> Visitor:
        """Those with nothing to lose make room first, and nobody whose page is open or whose work is running."""
        with self._lock:
            if len(self._known) >= MAX_VISITORS:
                known = self._known.values()
                away = [each for each in known if monotonic() - each.seen > AWAY_SECONDS and not each.is_busy]
                if not (spare := [each for each in known if each.is_empty] or away):
                    raise VlmError(f"The page already has {MAX_VISITORS} visitors. Try again later.")
                self._known.pop(spare[0].token).leave()
            visitor = Visitor(self._host, self._form, self._root)
            self._known[visitor.token] = visitor
            return visitor

    def expire(self) -> None:
        with self._lock:
            self._expire()

    def close(self) -> None:
        with self._lock:
            while self._known:
                self._known.popitem()[1].leave()

    def _expire(self) -> None:
        while self._known and monotonic() - next(iter(self._known.values())).seen > KEPT_SECONDS:
            self._known.popitem(last=False)[1].leave()
