"""One visitor's captions: made by the runner of `vlm caption`, edited, then downloaded."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile

from vlm_pipeline.batch.outputs.sidecars import sidecar_of
from vlm_pipeline.batch.runners.local import check_options, run_local
from vlm_pipeline.batch.tasks import Outcome, Row, encode_row
from vlm_pipeline.batch.workloads.captions import Captioning
from vlm_pipeline.errors import InputError
from vlm_pipeline.options.batch import CaptionOptions
from vlm_pipeline.options.fields import from_keywords
from vlm_pipeline.ui.web.files import Folder, cover, pages_of
from vlm_pipeline.ui.web.jobs import BackgroundJob, Stoppable
from vlm_pipeline.ui.web.models import ModelHost
from vlm_pipeline.ui.web.rendering import for_page
from vlm_pipeline.ui.web.settings import PageSettings

MAX_CAPTIONS = 500


@dataclass(frozen=True)
class Card:
    place: int
    row: Row  # as `vlm caption` writes it, with the file's name for its path
    cover: str
    notes: tuple[str, ...]


class CaptionSet:
    def __init__(self, host: ModelHost) -> None:
        self.cards: list[Card] = []
        self.total = 0
        self._host = host
        self._folder = Folder()

    def fill(
        self, job: BackgroundJob, files: Sequence[tuple[Path, str]], style: str, prompt: str, settings: PageSettings
    ) -> None:
        """`files` come with the visitor's names for them. A refusal leaves the earlier captions alone."""
        if not files:
            raise InputError("There is nothing to caption. Drop in some images first.")
        kept = Folder()  # a run can outlast its uploads
        try:
            self._fill(job, [(kept.keep(file), name) for file, name in files], style, prompt, settings)
        finally:
            kept.empty()

    def _fill(
        self, job: BackgroundJob, files: Sequence[tuple[Path, str]], style: str, prompt: str, settings: PageSettings
    ) -> None:
        tasks = [
            task._replace(fields=task.fields | {"path": Path(name).name})
            for file, name in files
            for task in _captioning(style, prompt, settings, pages_of(file, settings.pages)).tasks(file, lambda _: None)
        ]
        work = _captioning(style, prompt, settings, pages=None)
        if len(tasks) > MAX_CAPTIONS:
            raise InputError(f"The page makes up to {MAX_CAPTIONS} captions at a time. For more, use `vlm caption`.")
        with self._host.use(settings.model, job.cancel) as pipeline:
            check_options(pipeline, work, tasks[0])
            self.clear()
            self.total = len(tasks)
            with closing(run_local(Stoppable(pipeline, job), work, enumerate(tasks))) as outcomes:
                for outcome in outcomes:
                    if job.cancel.is_set():
                        return
                    card = self._card(outcome, Path(tasks[outcome.place].images[0]))
                    self.cards = sorted([*self.cards, card], key=lambda card: card.place)

    def edit(self, captions: Mapping[int, str]) -> None:
        """By place in the input."""
        for card in self.cards:
            # A browser gives back every line break as "\n".
            if card.place in captions and captions[card.place].splitlines() != card.row["caption"].splitlines():
                card.row["caption"] = captions[card.place]
                if "fields" in card.row:
                    card.row["fields"] = _fields_of(card.row["caption"])

    def write_jsonl(self) -> Path:
        path = self._folder.new_path("captions.jsonl")
        path.write_bytes(b"".join(encode_row(card.row) for card in self.cards))
        return path

    def write_sidecars(self) -> Path:
        path = self._folder.new_path("captions.zip")
        uses: Counter[str] = Counter()
        with ZipFile(path, "w", ZIP_DEFLATED) as archive:
            for row in (card.row for card in self.cards if "caption" in card.row):
                name = sidecar_of(row).name
                uses[name.lower()] += 1
                # a.jpg and a.png would share a.txt, so the later ones go in numbered folders.
                folder = f"{count}/" if (count := uses[name.lower()]) > 1 else ""
                archive.writestr(folder + name, row["caption"])
        return path

    def clear(self) -> None:
        self.cards, self.total = [], 0
        self._folder.empty()

    def _card(self, outcome: Outcome, path: Path) -> Card:
        row, picture = outcome.row, ""
        if "error" in row:
            row["error"] = for_page(row["error"])
        with suppress(InputError):  # then the row says why
            picture = self._folder.show(cover(path, str(row.get("page", 1))))
        return Card(outcome.place, row, picture, outcome.notes)


def _captioning(style: str, prompt: str, settings: PageSettings, pages: str | None) -> Captioning:
    asked = {"prompt": prompt} if prompt else {"style": style}
    (options,) = from_keywords({**asked, "system": settings.system, "pages": pages}, CaptionOptions)
    return Captioning(options, settings.image_options, settings.generation)


def _fields_of(caption: str) -> object:
    with suppress(ValueError, RecursionError):
        return json.loads(caption)
    return None
