from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest

from tests.scripted import scripted_pipeline
from tests.tasks.search.colours import colour_embedder
from vlm_pipeline.embedder import Embedder
from vlm_pipeline.errors import VlmError
from vlm_pipeline.options.model import ModelOptions
from vlm_pipeline.pool import ModelPool


@pytest.fixture
def events(tmp_path, monkeypatch):
    """Models are files here, whose names give their sizes."""
    monkeypatch.chdir(tmp_path)
    for name in ("a40", "b40", "c40", "d500"):
        (tmp_path / f"{name}.rkllm").write_bytes(bytes(int(name[1:])))
    return []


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
    pool = make_pool(events, memory_limit=100)
    for name in ("a40", "b40", "a40", "c40", "d500"):
        use(pool, name)
    assert events == ["+a", "+b", "-b", "+c", "-a", "-c", "+d"]


def test_a_model_in_use_is_never_unloaded(events):
    pool = make_pool(events, memory_limit=50)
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
