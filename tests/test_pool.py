from concurrent.futures import CancelledError, ThreadPoolExecutor
from pathlib import Path
from threading import Barrier, Event

import pytest

from tests.scripted import scripted_pipeline
from tests.tasks.search.colours import colour_embedder
from tests.ui.server.serving import wait_until
from vlm_pipeline.embedder import Embedder
from vlm_pipeline.errors import MemoryLimitError, VlmError
from vlm_pipeline.options.model import ModelOptions
from vlm_pipeline.pool import TEXT_READER_BYTES, ModelPool, memory_needed


@pytest.fixture
def events(tmp_path, monkeypatch):
    """Models are files here, whose names give their sizes."""
    monkeypatch.chdir(tmp_path)
    for name in ("a40", "b40", "c40", "d500"):
        (tmp_path / f"{name}.rkllm").write_bytes(bytes(int(name[1:])))
    return []


def room_for(count):
    return count * memory_needed(ModelOptions(model="a40.rkllm"))


def make_pool(events, **limits):
    def load(options, progress):
        pipeline = scripted_pipeline()
        pipeline.decoder.close = lambda: events.append(f"-{options.model[0]}")
        events.append(f"+{options.model[0]}")
        return pipeline

    return ModelPool(load=load, **limits)


def use(pool, name):
    with pool.lease(ModelOptions(model=f"{name}.rkllm")) as models:
        return models.pipeline


def test_a_model_is_loaded_once_on_first_need_and_closed_with_the_pool(events):
    with make_pool(events) as pool, ThreadPoolExecutor(8) as threads:
        assert pool.lease(ModelOptions(model="b40.rkllm")).batch_size and events == []
        assert len(set(threads.map(lambda _: use(pool, "a40"), range(32)))) == 1
    assert events == ["+a", "-a"]
    with pytest.raises(VlmError, match="closed"):
        use(pool, "a40")


def test_the_least_recently_used_model_is_unloaded_before_the_next_is_loaded(events):
    pool = make_pool(events, memory_limit=room_for(2))
    for name in ("a40", "b40", "a40", "c40", "d500"):
        use(pool, name)
    assert events == ["+a", "+b", "-b", "+c", "-a", "-c", "+d"]


def test_a_model_in_use_is_never_unloaded(events):
    pool = make_pool(events, memory_limit=room_for(1))
    with ThreadPoolExecutor() as threads:
        with pool.lease(ModelOptions(model="a40.rkllm")) as models:
            assert models.pipeline
            waiting = threads.submit(use, pool, "b40")
            with pytest.raises(TimeoutError):
                waiting.result(0.2)
            assert events == ["+a"]
        waiting.result(60)
    with pytest.raises(VlmError, match="closed"):
        _ = models.pipeline
    assert events == ["+a", "-a", "+b"]


def test_a_failed_load_is_tried_once_for_each_job():
    def load(options, progress):
        tries.append(options)
        raise VlmError("No network.")

    tries, pool = [], ModelPool(load=load)
    first, second = pool.lease(ModelOptions()), pool.lease(ModelOptions())
    for models in (first, first, second):
        with pytest.raises(VlmError, match="No network"):
            _ = models.pipeline
    assert len(tries) == 2


def test_jobs_that_need_a_second_model_do_not_wait_for_each_other(events, monkeypatch):
    asked, both_hold_one = [], Barrier(2)
    monkeypatch.setattr(Embedder, "load", lambda options, _: asked.append(options) or colour_embedder())
    pool = make_pool(events, max_models=2)

    def job(name):
        with pool.lease(ModelOptions(model=f"{name}.rkllm", threads=3, lora_scale=2.0)) as models:
            assert models.pipeline
            both_hold_one.wait(60)
            embedder = models.embedder()
            both_hold_one.wait(60)
            return embedder

    with ThreadPoolExecutor() as threads:
        first, second = threads.map(job, ("a40", "b40"), timeout=60)
    assert first is second and asked == [ModelOptions(model="siglip2", threads=3)]
    assert sum(event.startswith("-") for event in events) == 1


def test_the_limit_counts_working_memory_and_the_text_reader(events, monkeypatch):
    with pytest.raises(MemoryLimitError, match="memory_limit"):
        use(make_pool(events, memory_limit=100 << 20), "a40")
    pool = make_pool(events, memory_limit=room_for(1))
    use(pool, "a40")
    with pytest.raises(MemoryLimitError):
        use(pool, "d500")
    assert events == ["+a"]
    monkeypatch.delenv("VLM_TEXT_READER")
    with pytest.raises(MemoryLimitError):
        use(pool, "b40")
    use(make_pool(events, memory_limit=room_for(1) + TEXT_READER_BYTES), "b40")


def test_steady_traffic_does_not_starve_a_job_that_waits_for_room(events):
    pool = make_pool(events, memory_limit=room_for(1))
    with ThreadPoolExecutor() as threads:
        with pool.lease(ModelOptions(model="a40.rkllm")) as models:
            assert models.pipeline
            jobs = []
            for name in ("b40", "a40"):
                jobs.append(threads.submit(use, pool, name))
                wait_until(lambda: len(pool._queue) == len(jobs))
        assert all(job.result(60) for job in jobs)
    assert events == ["+a", "-a", "+b", "-b", "+a"]


def test_a_job_that_gives_up_holds_nobody_up(events):
    pool, cancel = make_pool(events, memory_limit=room_for(1)), Event()
    with ThreadPoolExecutor() as threads, pool.lease(ModelOptions(model="a40.rkllm")) as models:
        assert models.pipeline
        waiting = threads.submit(lambda: pool.lease(ModelOptions(model="b40.rkllm"), cancel).pipeline)
        wait_until(lambda: pool._queue)
        cancel.set()
        assert threads.submit(use, pool, "a40").result(60) is models.pipeline
        assert isinstance(waiting.exception(60), CancelledError)


def test_a_second_model_waits_for_room_and_is_refused_if_none_can_come(events, monkeypatch):
    monkeypatch.setattr(Embedder, "load", lambda *_: events.append("+search") or colour_embedder())
    pool = make_pool(events, memory_limit=room_for(2))
    with ThreadPoolExecutor() as threads, pool.lease(ModelOptions(model="a40.rkllm")) as models:
        with pool.lease(ModelOptions(model="b40.rkllm")) as other:
            assert models.pipeline and other.pipeline
            second = threads.submit(models.embedder, "c40.rkllm")
            wait_until(lambda: pool._queue)
        assert second.result(60) and events == ["+a", "+b", "-b", "+search"]
        with pytest.raises(MemoryLimitError):
            models.embedder("b40.rkllm")


def test_a_model_that_proves_too_large_once_it_is_downloaded_can_come_back(events):
    def load(options, progress):
        Path("new.rkllm").write_bytes(bytes(500))
        return scripted_pipeline()

    pool = ModelPool(load=load, memory_limit=room_for(1))
    for name in ("new", "a40", "new"):
        use(pool, name)
        assert pool.loaded() == {ModelOptions(model=f"{name}.rkllm")}
