"""The decoder in its child process, against the C stand-in."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from threading import Event

import numpy as np
import pytest

from tests.encoders.exported import write_encoder
from vlm_pipeline.decoders.rkllm.reply import DEFAULT_TOP_K
from vlm_pipeline.errors import ContextOverflowError, InputError, ModelError, VlmError
from vlm_pipeline.messages import Message, RawPrompt
from vlm_pipeline.models.rockchip.loading import load_rkllm
from vlm_pipeline.options.generation import GenerationOptions
from vlm_pipeline.options.image import ImageOptions
from vlm_pipeline.options.model import ModelOptions
from vlm_pipeline.pipeline import Pipeline
from vlm_pipeline.runtime import child
from vlm_pipeline.samples import SAMPLES

pytestmark = pytest.mark.full
both_layouts = pytest.mark.parametrize("stand_in", ["1.2.3", "1.3.0"], indirect=True)
FINE = "A fine day."


@pytest.fixture
def load(stand_in):
    with ExitStack() as stack:

        def load(**options):
            parts = load_rkllm(ModelOptions.of({"model": stand_in.model} | options))
            return stack.enter_context(closing(Pipeline("test", *parts)))

        yield load


@pytest.fixture
def qwen3(stand_in):
    stand_in.set_width(32)
    encoder = write_encoder(stand_in.folder / "v.onnx", size=None, cell=32, outputs=4, grid=True)
    return {"family": "qwen3-vl", "vision_encoder": encoder, "embedding_width": 8}


def messages(*turns, system=None):
    parts = [turn if isinstance(turn, tuple) else (turn,) for turn in turns]
    dialogue = [Message(("user", "assistant")[at % 2], each) for at, each in enumerate(parts)]
    return [Message("system", (system,)), *dialogue] if system else dialogue


def ask(pipeline, *turns, system=None, **options):
    return pipeline.respond(messages(*turns, system=system), GenerationOptions(**options)).collect()


def photo(pipeline, name="chelsea.png"):
    return pipeline.prepare(SAMPLES / name, ImageOptions())


@both_layouts
def test_answers_limits_and_failures_in_one_load(stand_in, load, capfd):
    pipeline = load()
    answer = ask(pipeline, "12345678")
    assert (answer.text, answer.finish_reason, answer.notes) == (FINE, "stop", ())
    assert (answer.prompt_tokens, answer.completion_tokens) == (2, 3)
    assert stand_in.last("run", "prompt", "role", "keep_history") == ("12345678", "user", 1)
    assert stand_in.last("init", "top_k", "temperature", "repeat") == (1, 1, 1)
    assert ask(pipeline, "@split").text == "café 🐈\ufffd"
    assert ask(pipeline, "@null").text == "ab"
    answer = ask(pipeline, "@count", max_new_tokens=3)
    assert (answer.text, answer.finish_reason, answer.completion_tokens) == ("0 1 2", "length", 3)
    answer = ask(pipeline, "@count", stop="3 4")
    assert (answer.text, answer.finish_reason) == ("0 1 2 ", "stop")
    assert ask(pipeline, "@loop").finish_reason == "repetition"
    for prompt in ("@error", "@fail"):
        with pytest.raises(VlmError, match="raise `max_context_len`"):
            ask(pipeline, prompt)
    assert "dropped early tokens" in ask(pipeline, "@dense").notes[0]
    with pytest.raises(ContextOverflowError):
        pipeline.respond(messages("word " * 4000), GenerationOptions())
    assert ask(pipeline, "hi", enable_thinking=True).text == FINE
    assert stand_in.last("run", "thinking") == (1,)
    assert len(stand_in.calls("init")) == 1 and not stand_in.calls("set_chat_template")
    assert stand_in.last("init")["pid"] != os.getpid()
    pipeline.close()
    assert stand_in.calls("destroy") and capfd.readouterr() == ("", "")


@both_layouts
def test_a_crash_or_a_hang_is_an_error_and_the_next_request_works(stand_in, load, monkeypatch):
    pipeline = load()
    with pytest.raises(VlmError, match=r"1\.\d\.\d crashed \(Segmentation fault\).*out of NPU memory"):
        ask(pipeline, "@segfault")
    assert ask(pipeline, "hi").text == FINE
    with monkeypatch.context() as patch, pytest.raises(VlmError, match="stopped responding"):
        patch.setattr(child, "SILENCE_SECONDS", 0.3)
        ask(pipeline, "@hang")
    monkeypatch.setattr(child, "CANCEL_SECONDS", 0.1)
    stream = pipeline.respond(messages("@hang"), GenerationOptions())
    assert next(stream).text == "Half"
    stream.close()
    assert (stream.collect().finish_reason, stream.answer.text) == ("cancelled", "Half")
    assert ask(pipeline, "hi").text == FINE


def test_closing_ends_a_hung_run(stand_in, load):
    pipeline = load()
    stream = pipeline.respond(messages("@hang"), GenerationOptions())
    next(stream)
    pipeline.close()
    with pytest.raises(VlmError, match="closed"):
        stream.collect()
    with pytest.raises(ProcessLookupError):
        os.kill(stand_in.last("init")["pid"], 0)


def test_requests_take_turns_and_an_abandoned_one_holds_nobody_up(stand_in, load):
    pipeline = load()
    abandoned = pipeline.respond(messages("@count"), GenerationOptions())
    next(abandoned)
    abandoned.close()
    with ThreadPoolExecutor(4) as pool:
        texts = list(pool.map(lambda n: ask(pipeline, f"@say this is {n}").text, range(8)))
    assert texts == [f"this is {n}" for n in range(8)]
    assert len(stand_in.calls("init")) == 1 and stand_in.calls("abort")


def test_a_waiting_request_can_be_cancelled(stand_in, load):
    class CancelledOnceQueued(Event):
        """A request first looks at this after it has joined the queue."""

        def is_set(self):
            was_set = super().is_set()
            self.set()
            return was_set

    decoder = load().decoder
    running = decoder.generate(messages("@hang"), GenerationOptions(), Event(), None)
    next(running)
    *_, last = decoder.generate(messages("never"), GenerationOptions(), CancelledOnceQueued(), None)
    assert last.answer.finish_reason == "cancelled"
    assert len(stand_in.calls("run")) == 1


@both_layouts
def test_history_continues_only_what_the_runtime_last_saw(stand_in, load):
    pipeline = load(family="qwen2-vl")
    replayed = "{}<|im_end|>\n<|im_start|>assistant\n{}<|im_end|>\n<|im_start|>user\n{}".format
    ask(pipeline, "one")
    answer = ask(pipeline, "one", FINE, "two")
    assert stand_in.last("run", "prompt", "cached") == ("two", 4)
    assert (answer.cached_tokens, answer.prompt_tokens) == (4, 5)
    ask(pipeline, "secret")
    assert stand_in.last("run", "prompt", "cached") == ("secret", 0)
    ask(pipeline, "one", FINE, "two")
    assert stand_in.last("run", "prompt", "cached") == (replayed("one", FINE, "two"), 0)
    ask(pipeline, "one")
    ask(pipeline, "one", "An edited answer.", "two")
    assert stand_in.last("run", "prompt", "cached") == (replayed("one", "An edited answer.", "two"), 0)
    cut = ask(pipeline, "one", stop=" day").text  # the runtime holds more than the caller was given
    ask(pipeline, "one", cut, "two")
    assert stand_in.last("run", "cached") == (0,)


def test_a_system_prompt_does_not_outlive_its_conversation(stand_in, load):
    pipeline = load(family="qwen3-vl")
    answer = ask(pipeline, "hi", system="Be {brief}.", enable_thinking=True)
    assert "`enable_thinking` was not applied" in answer.notes[0]
    assert stand_in.last("set_chat_template", "system") == ("<|im_start|>system\nBe {brief}.<|im_end|>\n",)
    ask(pipeline, "hi", FINE, "more", system="Be {brief}.")
    assert stand_in.last("run", "prompt") == ("more",)
    ask(pipeline, "hi")
    assert stand_in.last("set_chat_template", "system", "prefix") == ("", "<|im_start|>user\n")
    assert not ask(pipeline, "hi", enable_thinking=True).notes  # only a load restores the model's template
    assert len(stand_in.calls("init")) == 2


def test_flags_reach_the_runtime(stand_in, load):
    flags = {"n_keep": 9, "threads": 3, "base_domain_id": 2, "embed_flash": False, "max_context_len": 512}
    lora = stand_in.file("lora.rkllm")
    pipeline = load(family="smolvlm", keep_history=False, role="tool", lora=lora, lora_scale=0.5, **flags)
    assert "`keep_history=False`" in ask(pipeline, "one", FINE, "two").notes[0]
    assert stand_in.last("run", "prompt", "keep_history", "role", "lora") == ("two", 0, "tool", "adapter")
    assert stand_in.last("init", "n_keep", "mask", "domain", "flash", "context") == (9, 0xE0, 2, 0, 512)
    assert stand_in.last("load_lora", "scale") == (0.5,)
    template = ("", "<|im_start|>", "<end_of_utterance>\nAssistant:")
    assert stand_in.last("set_chat_template", "system", "prefix", "postfix") == template
    assert stand_in.last("run")["new_tokens"] < 512


@both_layouts
def test_sampling_is_applied_and_what_cannot_be_is_reported(stand_in, load):
    notes = " ".join(ask(load(), "hi", temperature=0.5, top_p=0.75, seed=1, min_p=0.1).notes)
    assert "`seed`" in notes and "`min_p`" in notes and "`top_k=0`" in notes
    reloaded = stand_in.version < "1.3"
    sampling = stand_in.last("init" if reloaded else "run", "temperature", "top_p", "top_k")
    assert sampling == (0.5, 0.75, DEFAULT_TOP_K)
    assert ("loaded again" in notes) == reloaded
    loads = [call["call"] for call in stand_in.calls("init", "destroy")]
    assert loads == (["init", "destroy", "init"] if reloaded else ["init"])


def test_structured_answers_are_checked_afterwards(stand_in, load):
    pipeline, schema = load(), "total float"
    answer = ask(pipeline, '@say ```json {"total": 2} ```~', schema=schema)
    assert answer.text == '{"total": 2}' and "checked afterwards" in answer.notes[0]
    assert '"total"' in stand_in.last("run")["prompt"].partition("~")[2]
    stream = pipeline.respond(messages("@say Cat.~"), GenerationOptions(choices="cat,dog"))
    assert "".join(chunk.text for chunk in stream) == "cat"
    for said, options, problem in [
        ('{"total": "x"}', {"schema": schema}, "does not fit"),
        ('{"total": NaN}', {"schema": schema}, "is not JSON"),
        ("1", {"schema": {"$ref": "#/missing"}}, "schema"),
        ("a bird", {"choices": "cat,dog"}, "not one of"),
    ]:
        with pytest.raises(VlmError, match=problem):
            ask(pipeline, f"@say {said}~", **options)


@both_layouts
def test_two_images_in_a_row_give_their_own_whole_buffers(stand_in, load, qwen3):
    pipeline = load(**qwen3, img_end_token="<end>")
    images = [photo(pipeline), photo(pipeline, "rocket.jpg")]
    for image in images:
        assert ask(pipeline, (image, "What?")).prompt_tokens == 196 + 3
        np.testing.assert_array_equal(stand_in.last("run")["rows"], pipeline.embed(image).ravel())
        keys = ("prompt", "cached", "images", "tokens", "width", "height", "start", "end", "content")
        markers = ("<|vision_start|>", "<end>", "<|image_pad|>")
        assert stand_in.last("run", *keys) == ("<image>What?", 0, 1, 196, 448, 448, *markers)
    assert not np.array_equal(*(call["rows"] for call in stand_in.calls("run")))
    ask(pipeline, (images[0], "What?"), FINE, "And?")  # the same words, but the runtime holds the other image
    np.testing.assert_array_equal(stand_in.last("run")["rows"], pipeline.embed(images[0]).ravel())
    if stand_in.version < "1.3":
        with pytest.raises(InputError, match="blends several images"):
            ask(pipeline, (*images, "Compare."))
    else:
        ask(pipeline, (*images, "Compare."))
        assert stand_in.last("run", "prompt", "images") == ("<image><image>Compare.", 2)


@pytest.mark.parametrize("width", [16, None])
def test_a_wrong_width_never_reaches_the_runtime(stand_in, load, qwen3, width):
    pipeline = load(**qwen3 | {"embedding_width": width})
    with pytest.raises(ModelError, match="32 wide but the decoder takes 4 joined outputs of"):
        ask(pipeline, (photo(pipeline), "What?"))
    assert not stand_in.calls("run")


def test_raw_prompts_skip_the_template(stand_in, load):
    pipeline, rows = load(embedding_width=8), np.ones((2, 8), np.float32)
    for content, kind in (("<|im_start|>", 0), ((1, 2), 1), (rows, 2)):
        assert pipeline.respond(RawPrompt(content), GenerationOptions()).collect().text == f" {FINE}"
        assert stand_in.last("run", "type", "keep_history") == (kind, 0)
    assert stand_in.last("set_chat_template", "system", "prefix", "postfix") == ("", "", "")
    np.testing.assert_array_equal(pipeline.decoder.forward(RawPrompt(rows), "hidden"), 2 * rows)
    assert pipeline.decoder.forward(RawPrompt((1, 2, 3)), "logits").shape == (3, 5)
    with pytest.raises(ModelError, match="4 wide"):
        pipeline.decoder.forward(RawPrompt(rows[:, :4]), "hidden")
    ask(pipeline, "hi")
    assert len(stand_in.calls("init")) == 2


def test_load_failures(stand_in, load):
    with pytest.raises(ModelError, match="invalid rkllm model!"):
        load(model=stand_in.file("invalid.rkllm"))
    with pytest.raises(VlmError, match="crashed"):
        load(model=stand_in.file("crashing.rkllm"))
    with pytest.raises(ModelError, match="converted for 1024 tokens"):
        load(model=stand_in.file("short.rkllm"), max_context_len=2048)
    assert load(model=stand_in.file("short.rkllm")).decoder.context_length == 1024
