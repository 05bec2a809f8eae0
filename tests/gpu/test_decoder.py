"""Tiny decoders on the GPU, beside the same ones on the CPU."""

from concurrent.futures import ThreadPoolExecutor
from threading import Event

import numpy as np
import onnx
import pytest
from gguf import GGMLQuantizationType as Type

from tests.gpu.transfers import transferred_bytes
from tests.tiny_gguf import VOCABULARY, alone_and_batched, relative_error, stepwise_logits, tiny_gguf
from vlm_pipeline.decoders.gguf.execution import attention_check, gpu_pool, gpu_stage, model_runner
from vlm_pipeline.decoders.gguf.graph.paged_attention import PAGE, PlainAttention
from vlm_pipeline.decoders.gguf.graph.placement import GIB, layer_bytes
from vlm_pipeline.errors import GpuMemoryError
from vlm_pipeline.messages import RawPrompt
from vlm_pipeline.options.generation import GenerationOptions
from vlm_pipeline.runtime.fair_lock import CPU_LOCK
from vlm_pipeline.runtime.gpu import nodes_on_cpu, start_provider

pytestmark = pytest.mark.gpu
PROMPT = tuple(range(40, 110))


def generate(engine, prompt=PROMPT, **options):
    options = GenerationOptions.of({"max_new_tokens": 12, "logprobs": 0} | options)
    return list(engine.generate(RawPrompt(prompt), options, Event(), None))[-1].answer


def assert_same_answer(answer, expected):
    assert answer.text == expected.text and answer.completion_tokens == expected.completion_tokens
    np.testing.assert_allclose(*([each.logprob for each in one.logprobs] for one in (answer, expected)), atol=0.02)


@pytest.fixture(params=["llama", "qwen35"])
def pair(request, device, load, tmp_path):
    path = tiny_gguf(tmp_path / "model.gguf", request.param, layers=4)
    return load(path, device=device, max_context_len=3 * PAGE), load(path)


@pytest.mark.parametrize(
    ("architecture", "kind", "on_gpu", "bound"),
    [
        ("llama", "Q8_0", 2, 0.02),
        ("llama", "F32", 2, 0.005),
        ("qwen35", "F32", 2, 0.005),
        ("qwen35", "Q4_0", 1, 0.02),
        ("qwen2", "F16", 1, 0.02),
        ("qwen3", "BF16", 2, 0.02),
        ("qwen3", "Q4_1", 2, 0.02),
        ("qwen2vl", "Q5_0", 2, 0.02),
    ],
)
def test_logits_match_the_cpus_and_no_node_falls_back(device, load, tmp_path, architecture, kind, on_gpu, bound):
    path = tiny_gguf(tmp_path / "model.gguf", architecture, Type[kind], width=128)
    engine, expected = load(path, device=device, gpu_layers=on_gpu), alone_and_batched(load(path))
    assert engine.runner.gpu_layers == on_gpu and nodes_on_cpu(engine.runner.session) == []
    for _ in range(5):  # from the third time on, CUDA replays each step
        assert relative_error(alone_and_batched(engine), expected) < bound


@pytest.mark.parametrize("on_gpu", [1, 2, 3])
def test_image_features_reach_their_layers_across_a_split(device, load, tmp_path, on_gpu):
    path = tiny_gguf(tmp_path / "model.gguf", "qwen3vl", layers=3, metadata={"qwen3vl.n_deepstack_layers": 2})
    prompt = RawPrompt(np.random.default_rng(0).standard_normal((9, 3 * 64), np.float32))
    engines = load(path, device=device, gpu_layers=on_gpu), load(path)
    assert relative_error(*(engine.forward(prompt, "hidden") for engine in engines)) < 0.005


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_plain_attention_stands_in_for_a_wrong_operator(device, load, tmp_path, monkeypatch, dtype):
    monkeypatch.setattr(attention_check, "has_float16", lambda provider: dtype == np.float16)
    monkeypatch.setattr(model_runner, "checked_attention", attention_check.checked_attention.__wrapped__)
    monkeypatch.setattr(attention_check, "KINDS", (Miscounting, PlainAttention))
    path = tiny_gguf(tmp_path / "model.gguf")
    engine, tokens = load(path, device=device), np.arange(PAGE + 5) % 200
    assert type(engine.runner.gpu.attention) is PlainAttention and nodes_on_cpu(engine.runner.session) == []
    assert relative_error(*(stepwise_logits(each, tokens, PAGE - 2) for each in (engine, load(path)))) < 0.005
    assert relative_error(alone_and_batched(engine), alone_and_batched(load(path))) < 0.005


class Miscounting(PlainAttention):
    def feeds(self, tables, lengths, tokens):
        feeds = super().feeds(tables, lengths, tokens)
        return feeds | {"mask": np.roll(feeds["mask"], 1, axis=2)}


@pytest.mark.parametrize("is_stale", [False, True])
def test_recorded_steps_are_used_only_if_they_follow_their_inputs(pair, monkeypatch, caplog, is_stale):
    """Vulkan records nothing, but takes the same path with fixed buffers."""
    stage = pair[0].runner.gpu
    stage._may_record = True
    if is_stale:
        update = gpu_stage._Call.update
        monkeypatch.setattr(
            gpu_stage._Call, "update", lambda call, new: update(call, new | {"rows": call.feeds["rows"]})
        )
    assert_same_answer(*(generate(engine) for engine in pair))
    assert bool(stage._recorded) == stage._may_record != is_stale and ("without CUDA graphs" in caplog.text) == is_stale


def test_a_step_moves_one_row_and_its_logits_and_leaves_the_cache_alone(device, load, tmp_path):
    runner = load(tiny_gguf(tmp_path / "model.gguf"), device=device).runner
    tensors, moved = dict(runner.kv.pages.tensors), []
    for tokens in (3, 2 * PAGE):
        runner.step(0, runner.embed(np.zeros(tokens, int))[None], np.zeros((1, tokens, 3), np.int64))
        moved.append(transferred_bytes(runner))
    assert all(4 * VOCABULARY < each < 4 * VOCABULARY + 1000 for each in moved), moved
    assert runner.kv.pages.tensors == tensors and runner.kv.pages.copied_rows == 0
    assert runner.cpu is None and runner.kv.tokens.size == 0
    nodes = onnx.load(runner.gpu.graph, load_external_data=False).graph.node
    assert {node.op_type for node in nodes if any("kv." in name for name in node.input)} == {"PagedAttention"}


def test_sequences_of_many_lengths_are_batched_while_the_pools_grow(pair):
    prompts = [tuple((seed + at * seed) % 200 for at in range(seed * 37 % 300 + 1)) for seed in range(1, 13)]
    with ThreadPoolExecutor(len(prompts)) as pool:
        answers, expected = (list(pool.map(lambda each: generate(engine, each), prompts)) for engine in pair)  # noqa: B023
    for answer, wanted in zip(answers, expected, strict=True):
        assert_same_answer(answer, wanted)
    assert pair[0].runner.kv.pages.rows > 5 and pair[0].runner.kv.used_bytes == 0


def test_prefixes_are_shared_and_not_overwritten(pair):
    shared = tuple(at % 199 for at in range(PAGE + 33))
    for turn, ending in enumerate([(), (1, 2) * 20, (3, 4) * 20, (1, 2) * 20, ()]):
        answer, expected = (generate(engine, shared + ending) for engine in pair)
        assert_same_answer(answer, expected)
        assert answer.cached_tokens >= PAGE + 32 if turn else answer.cached_tokens == 0


def test_beams_fork_across_a_pages_edge(pair):
    prompt = tuple(at % 199 for at in range(PAGE - 3))
    assert_same_answer(*(generate(engine, prompt, beams=4) for engine in pair))


def test_a_draft_is_kept_as_far_as_it_is_right(device, load, tmp_path):
    engine, prompt = load(tiny_gguf(tmp_path / "model.gguf"), device=device), tuple(range(PAGE - 6))
    expected, rollbacks, take_back = generate(engine, prompt, max_new_tokens=24), [], engine.runner.kv.take_back
    engine.runner.kv.take_back = lambda *given: (rollbacks.append(given), take_back(*given))
    written = [each.utf8[0] for each in expected.logprobs]
    ids = {engine.tokenizer.piece(token): token for token in range(VOCABULARY)}
    right = [ids[bytes([each])] for each in written]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "vlm_pipeline.decoders.gguf.sampling.completion.Completion.draft",
            lambda self: [*right[len(self.tokens) :][:3], 7, 7, 7, 7],
        )
        assert_same_answer(generate(engine, prompt, max_new_tokens=24), expected)
    assert rollbacks


def test_the_gpu_works_while_the_cpu_is_taken(pair):
    with CPU_LOCK, ThreadPoolExecutor(1) as pool:
        assert pool.submit(generate, pair[0]).result(timeout=120).completion_tokens == 12


@pytest.fixture
def auto_takes_the_gpu(device, monkeypatch):
    """It would pass over a software one."""
    monkeypatch.setattr(model_runner, "start_provider", lambda name: start_provider(name.replace("auto", device)))


@pytest.mark.parametrize("architecture", ["llama", "qwen35"])
def test_the_probe_passes_and_leaves_nothing_behind(auto_takes_the_gpu, load, tmp_path, architecture):
    path = tiny_gguf(tmp_path / "model.gguf", architecture, layers=4)
    engine = load(path, device="auto")
    assert engine.runner.gpu_layers == 4 and engine.runner.kv.used_bytes == 0
    assert_same_answer(generate(engine), generate(load(path, device="cpu")))


def test_a_model_too_large_to_load_is_split(device, load, tmp_path, monkeypatch, caplog):
    def allocate(self, rows, allocate=gpu_pool.GpuPool._allocate):
        if len(self._shapes) > 2:
            raise GpuMemoryError("full")
        return allocate(self, rows)

    monkeypatch.setattr(gpu_pool.GpuPool, "_allocate", allocate)
    path = tiny_gguf(tmp_path / "model.gguf", layers=4)
    engine = load(path, device=device)
    assert engine.runner.gpu_layers == 1 and "3 of the decoder's 4 layers now run on the CPU" in caplog.text
    assert_same_answer(generate(engine), generate(load(path)))


@pytest.mark.parametrize("architecture", ["llama", "qwen35"])
def test_answers_go_on_when_the_cache_outgrows_the_memory(device, load, tmp_path, caplog, architecture):
    path = tiny_gguf(tmp_path / "model.gguf", architecture, layers=4)
    roomy = load(path, device=device, max_context_len=PAGE)
    needed = sum(layer_bytes(roomy.file, PAGE, roomy.runner.provider))
    tight = load(path, device=device, max_context_len=PAGE, gpu_memory=1.01 * needed / GIB)
    assert tight.runner.gpu_layers == 4
    work = [{"beams": 4}, {}, {"prompt": (1, 2, 3)}]
    with ThreadPoolExecutor(3) as pool:
        answers = list(pool.map(lambda options: generate(tight, **options), work))
    for answer, options in zip(answers, work, strict=True):
        assert_same_answer(answer, generate(roomy, **options))
    assert tight.runner.gpu_layers < 4 and "ran out of memory" in caplog.text
