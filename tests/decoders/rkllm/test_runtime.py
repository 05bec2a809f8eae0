"""The binding, through real ctypes, against the C stand-in in each layout."""

import json
import threading
import time
from contextlib import ExitStack
from dataclasses import astuple
from unittest.mock import patch

import numpy as np
import pytest

from tests.decoders.rkllm.stand_in import VERSIONS
from vlm_pipeline.decoders.rkllm import (
    Images,
    Markers,
    Multimodal,
    RunOptions,
    Runtime,
    Sampling,
    Settings,
    Videos,
    default_settings,
    packing,
)
from vlm_pipeline.decoders.rkllm import run as run_module
from vlm_pipeline.decoders.rkllm import runtime as runtime_module
from vlm_pipeline.errors import InputError, ModelError, VlmError
from vlm_pipeline.runtime.board import CHIPS

pytestmark = [pytest.mark.full, pytest.mark.parametrize("stand_in", VERSIONS, indirect=True)]

SAMPLING = Sampling(
    top_k=7,
    top_p=0.5,
    temperature=0.25,
    repeat_penalty=1.5,
    frequency_penalty=0.75,
    presence_penalty=-1,
    mirostat=2,
    mirostat_tau=3,
    mirostat_eta=0.125,
)
SAMPLING_KEYS = ("top_k", "top_p", "temperature", "repeat", "frequency", "presence", "mirostat", "tau", "eta")
ROWS = np.arange(24, dtype=np.float32).reshape(3, 8)


@pytest.fixture
def runtime(stand_in):
    with Runtime(stand_in.model, Settings(image_markers=Markers("", "</é>", "<pad>"))) as opened:
        yield opened


def test_default_settings_come_from_the_library(stand_in):
    settings = default_settings()
    assert (settings.max_context_len, settings.sampling.top_k, settings.cpu_mask) == (512, 40, 0xF0)


def test_settings_reach_init_and_close_destroys_once(stand_in):
    settings = Settings(
        max_context_len=640,
        max_new_tokens=33,
        n_keep=5,
        sampling=SAMPLING,
        skip_special_token=False,
        base_domain_id=3,
        cpu_mask=0b1110,
        embed_flash=False,
    )
    with Runtime(stand_in.model, settings) as runtime:
        runtime.close()
    keys = (
        "model",
        "context",
        "new_tokens",
        "n_keep",
        "skip_special",
        "domain",
        "mask",
        "cpus",
        "flash",
        "batch",
    )
    assert stand_in.last("init", *keys) == (str(stand_in.model), 640, 33, 5, 0, 3, 14, 3, 0, 1)
    assert stand_in.last("init", *SAMPLING_KEYS) == astuple(SAMPLING)
    assert len(stand_in.calls("destroy")) == 1
    with pytest.raises(VlmError, match="closed"):
        runtime.run("hi")


def test_domain_and_cpus_follow_the_chip(stand_in, monkeypatch):
    for chip in CHIPS:
        monkeypatch.setattr(packing, "detect_chip", lambda chip=chip: chip)
        Runtime(stand_in.model).close()
    found = [(call["domain"], call["mask"]) for call in stand_in.calls("init")]
    assert found == [(1, 0xF0), (1, 0xF0), (0, 0x0F), (0, 0x0F)]


def test_the_handle_of_a_failed_init_is_never_used(stand_in):
    with pytest.raises(ModelError, match="could not load"):
        Runtime(stand_in.file("invalid.rkllm"))
    assert [call["call"] for call in stand_in.calls()] == ["init"]


def test_a_blocking_run(stand_in, runtime):
    result = runtime.run("héllo wo", RunOptions(role="tool", enable_thinking=True, keep_history=True))
    assert (result.text, result.token_ids, result.ended) == (" A fine day.", (100, 101, 102), "finished")
    assert astuple(result.performance) == (12, 3, 34, 3, 56)
    assert stand_in.last("run", "prompt", "role", "thinking", "keep_history") == ("héllo wo", "tool", 1, 1)
    assert runtime.kv_cache_sizes() == [6]
    runtime.clear_kv_cache(keep_system_prompt=True)
    assert (runtime.kv_cache_sizes(), stand_in.last("clear_kv_cache", "keep_system", "from")) == (
        [0],
        (1, None),
    )


def test_split_characters_arrive_whole_on_another_thread(stand_in, runtime):
    threads = set()
    run = runtime.start("@split", on_token=lambda token: threads.add(threading.get_ident()))
    assert [token.text for token in run] == ["caf", "é ", "", "🐈", "", "\ufffd"]
    assert threads and threading.get_ident() not in threads


def test_null_text_and_null_result(stand_in, runtime):
    assert runtime.run("@null").text == "ab"


@pytest.mark.parametrize(("prompt", "message"), [("@error", "reported an error"), ("@fail", "code -1")])
def test_failures_are_raised_in_the_caller(stand_in, runtime, prompt, message):
    with pytest.raises(VlmError, match=message):
        list(runtime.start(prompt))
    assert runtime.run("hi").text == " A fine day."


def test_a_callbacks_exception_aborts_and_is_raised(stand_in, runtime):
    with pytest.raises(ZeroDivisionError):
        runtime.start("@count", on_token=lambda token: 1 / 0).result()
    assert stand_in.calls("abort")


def test_a_non_blocking_run_can_be_watched_and_aborted(stand_in, runtime):
    run = runtime.start("@wait")
    while not stand_in.calls("run"):
        time.sleep(0.005)
    assert runtime.is_running() and not run.done
    with pytest.raises(VlmError, match="busy"):
        runtime.start("another")
    runtime.abort()
    result = run.result()
    assert (result.ended, result.text, runtime.is_running()) == (
        "aborted",
        "",
        False,
    )  # the late token is dropped


def test_leaving_the_loop_aborts(stand_in, runtime):
    run = runtime.start("@count")
    for _ in run:
        break
    assert run.done and run.result().ended == "aborted"


def test_an_abort_at_either_end_of_a_run_never_reaches_the_next(stand_in, runtime):
    for _ in range(10):
        run = runtime.start("@wait")
        run.abort()
        assert run.result(120).ended == "aborted"
        runtime.start("hi", on_token=lambda token: token.text == " day." and runtime.abort()).result()
        assert runtime.run("hi").text == " A fine day."


def test_pause_keeps_the_cache_and_a_range_can_be_cleared(stand_in, runtime):
    run = runtime.start("@count 123456789")
    run.pause()
    assert run.result().ended == "paused"
    [held] = runtime.kv_cache_sizes()
    runtime.clear_kv_range((1, 3))
    assert (stand_in.last("clear_kv_cache", "from", "to"), runtime.kv_cache_sizes()) == ((1, 3), [held - 2])
    with pytest.raises(InputError, match="start < end"):
        runtime.clear_kv_range((3, 3))


def test_close_aborts_before_it_destroys(stand_in, runtime):
    runtime.start("@wait")
    runtime.close()
    assert [call["call"] for call in stand_in.calls()][-1] == "destroy"


def test_native_async_run(stand_in):
    with Runtime(stand_in.model, Settings(is_async=True)) as runtime:
        run = runtime.start(ROWS.astype(np.float64))
        assert run.result().text == " A fine day."
        with pytest.raises(TimeoutError):
            runtime.run("@wait", timeout=0.05)
    np.testing.assert_array_equal(stand_in.calls("run_async")[0]["rows"], ROWS.ravel())


def test_tokens_in_and_logits_out(stand_in, runtime):
    logits = runtime.run([5, 6, 7], RunOptions(mode="logits")).array
    assert stand_in.last("run")["ids"].tolist() == [5, 6, 7]
    np.testing.assert_array_equal(logits, np.arange(15).reshape(3, 5))


def test_forward_embed_shapes(stand_in, runtime):
    np.testing.assert_array_equal(runtime.forward_embed(np.asfortranarray(ROWS)), 2 * ROWS, strict=True)
    np.testing.assert_array_equal(runtime.forward_embed(ROWS[None]), 2 * ROWS[None], strict=True)
    np.testing.assert_array_equal(runtime.forward_embed(ROWS, last_only=True), 2 * ROWS[-1], strict=True)
    assert runtime.forward_embed(ROWS[None], last_only=True).shape == (1, 8)
    assert len(stand_in.calls("clear_kv_cache")) == 4


def test_a_timeout_interrupts(stand_in, runtime):
    with pytest.raises(TimeoutError, match=r"aborted\.$"):
        runtime.forward_embed(np.full((1, 8), -1.0), timeout=0.05)
    assert runtime.forward_embed(ROWS).shape == (3, 8)


def test_a_run_that_ignores_abort_frees_the_caller_but_not_the_handle(stand_in, runtime, monkeypatch):
    gate = stand_in.folder / "gate"  # The run goes on once this file exists.
    monkeypatch.setenv("STAND_IN_GATE", str(gate))
    with ExitStack() as stack:
        stack.callback(gate.touch)
        for module in (run_module, runtime_module):
            stack.enter_context(patch.object(module, "ABORT_WAIT_SECONDS", 0.01))
        with pytest.raises(TimeoutError, match="has not stopped"):
            runtime.forward_embed(np.full((1, 8), -2.0), timeout=0.01)
        with pytest.raises(VlmError, match="busy"):
            runtime.close()
        assert not stand_in.calls("destroy")


def test_images(stand_in, runtime):
    rows = np.stack([ROWS, -ROWS])
    runtime.run(Multimodal("<image><image>Hm?", Images(rows, (56, 84))))
    keys = ("images", "tokens", "height", "width", "start", "end", "content")
    assert stand_in.last("run", *keys) == (2, 3, 56, 84, "", "</é>", "<pad>")
    np.testing.assert_array_equal(stand_in.last("run")["rows"], rows.ravel())


def test_what_came_with_1_3(stand_in, runtime):
    video = Multimodal("<video>", videos=Videos(np.stack([ROWS, ROWS])[None], (8, 8), Markers("", "", "<v>")))
    options = RunOptions(sampling=SAMPLING, max_new_tokens=2)
    if stand_in.version < "1.3":
        for attempt in (
            lambda: runtime.run(video),
            lambda: runtime.run("hi", options),
            lambda: Runtime(stand_in.model, Settings(ignore_eos_token=True)),
            lambda: Runtime(stand_in.model, tokenizer=list),
        ):
            with pytest.raises(InputError, match=r"1\.3\.0 or later"):
                attempt()
        return
    assert runtime.run(video, options).text == " A fine"
    assert stand_in.last("run", *SAMPLING_KEYS, "frames", "video_content") == (*astuple(SAMPLING), 2, "<v>")
    own = {"tokenizer": lambda text: [ord(each) % 3 for each in text], "embedder": lambda ids: ROWS[ids]}
    with Runtime(stand_in.model, Settings(ignore_eos_token=True), **own) as bare:
        bare.run("ab")
        with pytest.raises(InputError, match="room for 4"):
            bare.run("too long")
    np.testing.assert_array_equal(stand_in.last("callbacks")["rows"], ROWS[1:].ravel())
    assert stand_in.last("init", "ignore_eos") == (1,)


def test_lora_prompt_cache_template_and_tools(stand_in, runtime):
    adapter, cache = stand_in.file("adapter.rkllm"), stand_in.file("cache.bin")
    runtime.load_lora(adapter, "pirate", 0.5)
    runtime.run("hi", RunOptions(lora="pirate", save_prompt_cache=str(cache)))
    runtime.load_prompt_cache(cache)
    runtime.release_prompt_cache()
    runtime.set_chat_template("s", "", "p")
    runtime.set_function_tools("s", [{"name": "météo"}])
    assert stand_in.last("load_lora", "path", "name", "scale") == (str(adapter), "pirate", 0.5)
    assert stand_in.last("run", "lora", "save_cache") == ("pirate", str(cache))
    assert stand_in.last("load_prompt_cache", "path") == (str(cache),)
    assert stand_in.calls("release_prompt_cache")
    assert stand_in.last("set_chat_template", "system", "prefix", "postfix") == ("s", "", "p")
    tools, tag = stand_in.last("set_function_tools", "tools", "tag")
    assert (json.loads(tools), tag) == ([{"name": "météo"}], "tool_response")
    with pytest.raises(VlmError, match="rkllm_load_lora failed"):
        runtime.load_lora(stand_in.file("invalid.rkllm"), "broken")


def test_cross_attention_buffers_outlive_the_call(stand_in):
    keys, values = np.full((1, 3, 2, 4), 5.0), np.full((1, 2, 4, 3), 6.0)
    with Runtime(stand_in.model, Settings(use_cross_attn=True)) as runtime:
        runtime.set_cross_attention(keys, values, np.array([1.0, 0, 1]), np.arange(3))
        churn = [np.full(3, 9, np.float32) for _ in range(20)]
        runtime.run("hi")
        with pytest.raises(InputError, match="do not agree"):
            runtime.set_cross_attention(keys, keys, churn[0], np.arange(3))
    assert stand_in.last("set_cross_attn_params", "count", "key", "value") == (3, 5, 6)
    assert stand_in.last("run")["cross_mask"].tolist() == [1, 0, 1]


def test_a_batch(stand_in):
    with Runtime(stand_in.model, Settings(n_batch=2)) as runtime:
        results = runtime.start_batch(["one", "two"]).results()
        assert runtime.kv_cache_sizes() == [0, 0]
        with pytest.raises(InputError, match="n_batch = 2"):
            runtime.run("one")
    assert [call["prompt"] for call in stand_in.calls("run")] == ["one", "two"]
    assert [result.token_ids[0] for result in results] == [100, 1100]
