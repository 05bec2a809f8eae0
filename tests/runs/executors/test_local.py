"""The order in which a run's items ask the model."""

from dataclasses import dataclass, field
from threading import Event

import pytest

from tests.scripted import scripted_pipeline
from vlm_pipeline.answers import Answer, Chunk, Stream
from vlm_pipeline.pool import Models
from vlm_pipeline.runs.executors import local
from vlm_pipeline.tasks.base import Item, Task, TaskResult


@dataclass(frozen=True)
class FirstIsSlow(Task):
    """The first item is read only once the second is `ready`, or has `asked`."""

    command = "slow"

    until: str
    ready: Event = field(default_factory=Event)
    asked: Event = field(default_factory=Event)
    found_first_asking: list = field(default_factory=list)

    def perform(self, item, requests):
        def chunks():
            if item.fields["path"] == "second":
                self.found_first_asking.append(requests._previous_has_asked.is_set())
                self.asked.set()
            yield Chunk("", Answer(text="", finish_reason="stop", prompt_tokens=0, completion_tokens=0))

        if item.fields["path"] == "first":
            assert getattr(self, self.until).wait(60)
            if self.until == "ready":
                self.asked.wait(0.2)  # Time for the second item to overtake, if it can.
        else:
            self.ready.set()
        requests.collect(Stream(chunks(), Event()))
        return TaskResult({})


@pytest.mark.parametrize(("until", "patience", "is_in_order"), [("ready", 60, True), ("asked", 0.01, False)])
def test_an_item_waits_for_the_one_before_it_but_not_for_ever(monkeypatch, until, patience, is_in_order):
    monkeypatch.setattr(local, "ORDER_SECONDS", patience)
    task, items = FirstIsSlow(until), enumerate([Item({"path": "first"}), Item({"path": "second"})])
    outcomes = list(local.LocalExecutor(Models.of(scripted_pipeline()), at_once=2, raises=True).run(task, items))
    assert (len(outcomes), task.found_first_asking) == (2, [is_in_order])
