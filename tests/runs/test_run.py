"""`Run` and `Store`, as the page and the server use them."""

import io
import time
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from threading import Event, Thread

import numpy as np
import pytest
from PIL import Image

import vlm_pipeline as vp
from tests.runs.commands import write_pictures, write_records
from tests.scripted import echo, scripted_pipeline
from vlm_pipeline.options.fields import Options, option
from vlm_pipeline.options.generation import GenerationOptions
from vlm_pipeline.options.image import ImageOptions
from vlm_pipeline.pool import Models
from vlm_pipeline.runs.executors.local import LocalExecutor
from vlm_pipeline.runs.run import Run, RunProgress
from vlm_pipeline.runs.store import Store
from vlm_pipeline.tasks.base import Item, Task, TaskResult
from vlm_pipeline.tasks.options import RecordOptions
from vlm_pipeline.tasks.records import Answering

ITEMS = [Item({"path": name}) for name in "abc"]


@dataclass(frozen=True, kw_only=True)
class Before(Options):
    size: int = option(1, "")


@dataclass(frozen=True, kw_only=True)
class After(Options):
    size: int = option(2, "")
    added: bool = option(True, "")


@dataclass(frozen=True)
class Sizing(Task):
    command = "size"

    options: Options

    def perform(self, item, requests):
        return TaskResult({"fields": {"size": self.options.size, "unit": "cm"}})


def run_of(options, store, items=ITEMS):
    return Run(Sizing(options), items, LocalExecutor(Models.of(scripted_pipeline()), at_once=1), store=store)


def test_a_stopped_run_goes_on_after_a_restart_with_the_users_edit(tmp_path):
    with closing(Store(tmp_path)) as store:
        run = run_of(Before(), store)
        for _ in run:
            run.cancel()
        assert run.is_cancelled and (run.progress, run.progress.left) == (RunProgress(total=3, answered=1), 2)
        (entry,) = store.entries()
        store.edit(entry.id, {"fields.size": 9})
    with closing(Store(tmp_path)) as store:
        run = run_of(Before(), store)
        assert [row["fields"]["size"] for row in run.rows()] == [9, 1, 1]
        assert run.progress == RunProgress(total=3, earlier=1, answered=2)
        assert [row["fields"]["size"] for row in run_of(Before(size=5), store).rows()] == [9, 5, 5]
        store.revert(entry.id)
        assert [each.row["fields"] for each in store.entries()] == [{"size": 5, "unit": "cm"}] * 3
        store.remove([entry.id])
        assert [outcome.place for outcome in run_of(Before(size=5), store)] == [0]


@pytest.mark.parametrize(
    ("options", "asked"), [(After(), 0), (After(size=1), 0), (After(size=3), 3), (After(added=False), 3)]
)
def test_only_a_chosen_option_makes_results_outdated_and_no_new_option_or_default(tmp_path, options, asked):
    with closing(Store(tmp_path)) as store:
        list(run_of(Before(), store))
        assert len(list(run_of(options, store))) == asked


def test_another_thread_cancels_an_answer_that_never_ends(vlm):
    def endless(*_):
        begun.set()
        while True:
            time.sleep(0.01)
            yield ""

    begun, task = Event(), Answering(RecordOptions(), ImageOptions(), GenerationOptions(max_new_tokens=10**6))
    run = Run(task, [Item({}, "x")], LocalExecutor(Models.of(scripted_pipeline(endless, context_length=10**6))))
    Thread(target=lambda: begun.wait(60) and run.cancel()).start()
    assert list(run) == [] and run.progress.left == 1


def test_python_captions_arrays_images_and_bytes_among_paths(vlm):
    write_pictures("in", 1)
    array = np.full((8, 8, 3), 7, np.uint8)
    Image.fromarray(array + 2).save(data := io.BytesIO(), "PNG")
    model = vp.Model(scripted_pipeline())
    rows = model.caption([array, Path("in/00.png"), Image.fromarray(array + 1), data.getvalue()], prompt="x")
    assert [(Path(row["path"]).name, row["caption"]) for row in rows] == [
        ("<image 0>", "7,7,7 x"),
        ("00.png", "0,0,0 x"),
        ("<image 2>", "8,8,8 x"),
        ("<image 3>", "9,9,9 x"),
    ]
    assert [len(list(model.caption(each))) for each in (array, np.stack([array] * 2), Image.fromarray(array))] == [
        1,
        2,
        1,
    ]


def test_a_note_is_in_its_row_and_is_printed_with_its_file(vlm):
    write_pictures("in", 1)
    tall = np.full((4000, 100, 3), 255, np.uint8)
    tall[::40] = 0
    Image.fromarray(tall).save("in/tall.png")
    done = vlm("caption", "in")
    plain, noted = done.rows
    assert "notes" not in plain and "very tall" in noted["notes"][0] and "in/tall.png: A very tall" in done.stderr
    write_records("in.jsonl", [{"query": "x", "image": "in/tall.png", "notes": "mine"}])
    (row,) = vlm("batch", "--input-file", "in.jsonl").rows
    assert row["notes"] == "mine" and "very tall" in row["output_notes"][0]


def test_a_picture_that_is_replaced_while_it_is_captioned_gets_no_stale_caption(vlm):
    def replacing(prompt, options):
        Image.new("RGB", (9, 9), (5, 0, 0)).save("in/00.png")
        return echo(prompt, options)

    write_pictures("in", 1)
    assert "changed while" in vlm("caption", "in", "--sidecar", script=replacing, status=1).stderr
    vlm("caption", "in", "--sidecar")
    assert Path("in/00.txt").read_text().startswith("5,0,0")
