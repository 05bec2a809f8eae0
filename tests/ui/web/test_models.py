from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import ExitStack
from threading import Event

import pytest

from tests.ui.web.served import Models, wait_until
from vlm_pipeline.errors import InputError, ModelError
from vlm_pipeline.models.catalogue import ALIASES
from vlm_pipeline.models.resolver import resolve
from vlm_pipeline.models.store import combinations
from vlm_pipeline.models.store.manifest import DECODER, Manifest
from vlm_pipeline.options.model import ModelOptions
from vlm_pipeline.pool import Status
from vlm_pipeline.ui.web.settings import MAX_LOADED_MODELS, Site


def load(site, name):
    with site.pool.lease(site.model(name)) as models:
        return models.pipeline


def test_only_the_start_up_model_aliases_and_stored_models_are_offered(tmp_path, monkeypatch):
    monkeypatch.setenv("VLM_HOME", str(tmp_path))
    combinations.save("mine", ModelOptions(threads=1))
    for source in ("Some/Model", ALIASES["smolvlm-256m"]):
        (folder := resolve(source).copies()["q8_0"]).mkdir(parents=True)
        (folder / DECODER).touch()
        Manifest(source=source, revision="1", quant="q8_0", files={DECODER: 0}).write(folder)
    (tmp_path / "models" / "damaged" / "q8_0").mkdir(parents=True)
    site = (models := Models()).site()
    assert site.models == ["scripted", *list(ALIASES)[:4], "mine", "Some/Model"]
    with pytest.raises(InputError, match="does not offer"):
        load(site, str(tmp_path / "other.gguf"))
    assert models.loaded == {}


def test_another_model_gets_the_machine_flags_alone():
    site = (models := Models()).site(threads=3, lora="adapter.gguf")
    for name in ("scripted", "smolvlm-256m"):
        load(site, name)
    assert models.options["scripted"].lora.name == "adapter.gguf"
    assert models.options["smolvlm-256m"] == ModelOptions(model="smolvlm-256m", threads=3)


def test_a_model_waits_for_room_and_never_closes_one_in_use():
    site = (models := Models()).site()
    *others, last, extra = site.models[: MAX_LOADED_MODELS + 1]
    with ThreadPoolExecutor() as pool, ExitStack() as answering:
        for name in others:
            assert answering.enter_context(site.pool.lease(site.model(name))).pipeline
        with site.pool.lease(site.model(last)) as lease:
            assert lease.pipeline
            job = answering.enter_context(site.pool.lease(site.model(extra)))
            waiting = pool.submit(lambda: job.pipeline)
            with pytest.raises(TimeoutError):
                waiting.result(0.3)
            wait_until(lambda: "Waiting" in str(site.pool.loading_for(job)))
            assert models.closed == []
        waiting.result(30)
        assert models.closed == [last]
    site.pool.close()
    assert sorted(models.closed) == sorted(models.loaded)


def test_loading_reports_progress_and_outlives_a_cancelled_wait():
    site, cancel = (models := Models()).site(), Event()
    models.gate.clear()
    with ThreadPoolExecutor() as pool:
        job = site.pool.lease(site.model("scripted"), cancel)
        waiting = pool.submit(lambda: job.pipeline)
        wait_until(lambda: site.pool.loading_for(job) == Status("Downloading", 0.4))
        cancel.set()
        assert isinstance(waiting.exception(30), CancelledError)
    models.gate.set()
    wait_until(lambda: site.pool.loading_for(job) is None)


def test_a_failed_load_is_tried_again():
    failures, models = [ModelError("No network.")], Models()

    def loader(options, progress):
        if failures:
            raise failures.pop()
        return models(options, progress)

    site = Site(ModelOptions(model="scripted"), {}, None, loader)
    with pytest.raises(ModelError, match="No network"):
        load(site, "scripted")
    load(site, "scripted")
    assert list(models.loaded) == ["scripted"]
