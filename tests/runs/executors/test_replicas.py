import multiprocessing
import os
from functools import partial
from threading import Lock

import pytest

from tests.runs.commands import write_records
from tests.scripted import scripted_pipeline
from vlm_pipeline.errors import ModelError, VlmError
from vlm_pipeline.options.generation import GenerationOptions
from vlm_pipeline.options.image import ImageOptions
from vlm_pipeline.pool import Models
from vlm_pipeline.runs.executors import dispatch, replicas
from vlm_pipeline.runtime.devices import CUDA
from vlm_pipeline.tasks.base import Item
from vlm_pipeline.tasks.options import RecordOptions
from vlm_pipeline.tasks.records import Answering

WORK = Answering(RecordOptions(), ImageOptions(), GenerationOptions())
ITEMS = [(place, Item({"id": place}, "x")) for place in range(30)]


def load_naming_its_gpu(all_busy):
    """No replica answers until each has a task."""
    first, lock = iter([True]), Lock()

    def script(*_):
        with lock:
            if next(first, False):
                all_busy.wait(120)
        return [os.environ["CUDA_VISIBLE_DEVICES"]]

    return Models.of(scripted_pipeline(script, batch_size=1))


def load_dying():
    return Models.of(scripted_pipeline(lambda *_: os._exit(1)))


def load_failing():
    raise ModelError("The weights are damaged.")


@pytest.fixture
def shared_barrier():
    return multiprocessing.get_context("spawn").Barrier(2)


def test_replicas_share_the_tasks_and_see_one_gpu_each(shared_barrier):
    outcomes = list(replicas.run_replicas(partial(load_naming_its_gpu, shared_barrier), ["3", "5"], WORK, ITEMS))
    assert sorted(each.place for each in outcomes) == list(range(30))
    assert {each.row["output"] for each in outcomes} == {"3", "5"}


@pytest.mark.parametrize(("load", "cause"), [(load_dying, "replica on GPU 3 died"), (load_failing, "damaged")])
def test_a_replicas_failure_stops_the_run(load, cause):
    with pytest.raises(VlmError, match=cause):
        list(replicas.run_replicas(load, ["3"], WORK, ITEMS))


def test_tensor_parallel_size_says_what_it_does(vlm, monkeypatch):
    def run_here(load, gpus, task, items):
        chosen.extend(gpus)
        return dispatch.LocalExecutor(load()).run(task, items)

    chosen = []
    write_records("in.jsonl", [{"query": "x"}])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(replicas, "run_replicas", run_here)
    arguments = ("batch", "--input-file", "in.jsonl", "--tensor-parallel-size", 2, "--cuda-visible-devices", "4, 6, 7")
    assert "one replica runs" in vlm(*arguments, "--device", "cpu").stderr and not chosen
    monkeypatch.setattr(dispatch, "choose_provider", lambda _: CUDA)
    assert "the model is not split" in vlm(*arguments).stderr and chosen == ["4", "6"]
