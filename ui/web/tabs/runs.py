"""A tab that takes many files through the batch runner, and shows a card for each picture or page."""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import ClassVar

from vlm_pipeline.errors import InputError
from vlm_pipeline.runs.executors.local import LocalExecutor
from vlm_pipeline.runs.items import Outcome
from vlm_pipeline.runs.run import Run
from vlm_pipeline.tasks.base import Item, Row, Task
from vlm_pipeline.ui.web.jobs import BackgroundJob
from vlm_pipeline.ui.web.rendering import for_page
from vlm_pipeline.ui.web.tabs.base import Tab
from vlm_pipeline.ui.web.uploads import PREVIEW_PIXELS, Upload, cover

MAX_CARDS = 500


@dataclass(frozen=True, eq=False)
class RunPlan:
    model: str
    task: Task
    pages: str | None


@dataclass(eq=False)
class Card:
    upload: Upload
    page: int | None = None
    cover: str = ""
    row: Row = field(default_factory=dict)  # as the command writes it, with the file's name for its path
    notes: tuple[str, ...] = ()
    made_by: RunPlan | None = None
    edit: str | None = None

    @property
    def key(self) -> str:
        return f"{self.upload.id}-{self.page or 0}"

    @property
    def label(self) -> str:
        return f"{self.upload.name}, page {self.page}" if self.page else self.upload.name


class RunTab(Tab):
    """A card keeps what it has until a new row replaces it, and an edited one is never done again."""

    command: ClassVar[str]  # that has no limit
    cover_pixels: ClassVar[int] = PREVIEW_PIXELS

    cards: tuple[Card, ...] = ()
    plan: RunPlan | None = None
    job: BackgroundJob | None = None

    @abstractmethod
    def make_plan(self) -> RunPlan:
        """From the controls as they are now."""

    @abstractmethod
    def items_of(self, plan: RunPlan, upload: Upload) -> list[Item]: ...

    @property
    def is_busy(self) -> bool:
        return self.job is not None and self.job.is_running

    @property
    def is_empty(self) -> bool:
        return not self.cards

    @property
    def done(self) -> set[Card]:
        return set(filter(self.is_done, self.cards))

    def is_done(self, card: Card) -> bool:
        return card.edit is not None or (card.made_by is not None and card.made_by is self.plan)

    def add(self, upload: Upload) -> None:
        self._check_count(len(self.cards) + 1)
        card = Card(upload)
        try:
            card.cover = self.cover_of(card)
        except InputError as error:
            card.row = {"path": upload.name, "error": for_page(error.template)}
        self.cards += (card,)

    def cover_of(self, card: Card) -> str:
        return card.upload.show(cover(card.upload.path, card.page or 1, self.cover_pixels), self.cover_pixels)

    def on_start(self) -> None:
        if not self.cards:
            raise InputError("There are no files yet. Add some first.")
        if not self.is_busy:
            self._run(self.make_plan())

    def on_continue(self) -> None:
        """With the settings that the run began with."""
        if self.plan and not self.is_busy:
            self._run(self.plan)

    def on_stop(self) -> None:
        if self.job:
            self.job.stop()

    def on_remove(self, upload_id: str) -> None:
        self.cards = tuple(card for card in self.cards if card.upload.id != upload_id)

    def on_clear(self) -> None:
        self.on_stop()
        self.cards, self.plan, self.job = (), None, None

    def _run(self, plan: RunPlan) -> None:
        known, chosen = {card.key: card for card in self.cards}, list(self._items(plan))
        cards = [known.get(card.key, card) for card, _ in chosen]
        # Pages that the setting now leaves out keep their text.
        kept = [card for card in self.cards if card not in cards and card.row and "error" not in card.row]
        order = {card.upload.id: at for at, card in enumerate(self.cards)}
        self._check_count(len(cards) + len(kept))
        for card in kept:
            card.made_by = plan
        self.cards = tuple(sorted([*cards, *kept], key=lambda card: (order[card.upload.id], card.page or 0)))
        self.plan, items = plan, [item for _, item in chosen]
        self.job = BackgroundJob(partial(self._work, plan, list(zip(cards, items, strict=True))))

    def _work(self, plan: RunPlan, chosen: list[tuple[Card, Item]], job: BackgroundJob) -> None:
        left = [(card, item) for card, item in chosen if not self.is_done(card)]
        with self.models(plan.model, job) as models:
            run = Run(plan.task, [item for _, item in left], LocalExecutor(models))
            job.on_stop(run.cancel)
            for outcome in run:
                self._show(left[outcome.place][0], outcome, plan)

    def _show(self, card: Card, outcome: Outcome, plan: RunPlan) -> None:
        row = outcome.row
        if not card.cover:
            with suppress(InputError):  # then the row says why
                card.cover = self.cover_of(card)
        notes = tuple(map(for_page, outcome.notes))
        if "error" in row and card.row and "error" not in card.row:
            card.notes = (f"This is the earlier text. {for_page(row['error'])}",)
        else:
            card.row, card.notes = row | ({"error": for_page(row["error"])} if "error" in row else {}), notes
        card.made_by = plan

    def _items(self, plan: RunPlan) -> Iterator[tuple[Card, Item]]:
        for upload in dict.fromkeys(card.upload for card in self.cards):
            for item in self.items_of(plan, upload):
                yield Card(upload, item.fields.get("page")), item._replace(fields=item.fields | {"path": upload.name})

    def _check_count(self, count: int) -> None:
        if count > MAX_CARDS:
            raise InputError(f"The page takes up to {MAX_CARDS} pictures and pages. For more, use `{self.command}`.")
