"""Continuous batching, on real graphs of tiny models."""

import gc
import random
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Event

import numpy as np
import pytest

from tests.tiny_gguf import open_engine, relative_error, stepwise_logits, tiny_gguf
from vlm_pipeline.decoders.gguf.engine import DEFAULT_CONTEXT
from vlm_pipeline.decoders.gguf.execution import scheduler
from vlm_pipeline.decoders.gguf.execution.inputs import from_tokens
from vlm_pipeline.decoders.gguf.execution.requests import Request
from vlm_pipeline.errors import ContextOverflowError, InputError, VlmError
from vlm_pipeline.messages import RawPrompt
from vlm_pipeline.options.generation import GenerationOptions

FLOAT32_ERROR = 1e-4
both_kinds = pytest.mark.parametrize("architecture", ["llama", "qwen35"])


class Script(Request):
    """Feeds given tokens after its prompt and keeps the logits. `actions[n]` runs after the nth of them."""

    def __init__(self, engine, prompt, answer, actions=None):
        super().__init__(from_tokens(engine.runner, np.array(prompt, np.int32), []), Event())
        self.prompt, self.answer, self.actions, self.logits = list(prompt), list(answer), actions or {}, []

    def accept(self, hidden, logits, prompt_done):
        if prompt_done:
            self.logits.append(logits[-1].copy())
            self.done = len(self.logits) > len(self.answer)
            self.next_tokens = [0 if self.done else self.answer[len(self.logits) - 1]]
            self.actions.get(len(self.logits), lambda job: None)(self)


def run(engine, *jobs):
    """Submit together, and wait. Returns each job's error or None."""
    with engine.scheduler._changed:
        for job in jobs:
            engine.scheduler.submit(job)
    return [outcome(job) for job in jobs]


def outcome(job):
    try:
        list(job.results())
    except Exception as error:
        return error


def assert_as_alone(engine, job):
    tokens = job.prompt + job.answer
    alone = stepwise_logits(engine, tokens, len(tokens))[len(job.prompt) - 1 :]
    assert relative_error(np.array(job.logits), alone[: len(job.logits)]) < FLOAT32_ERROR


def watch_steps(engine):
    steps, step = [], engine.runner.step

    def watched(first, rows, positions, every=False):
        steps.append(rows.shape[:2])
        return step(first, rows, positions, every)

    engine.runner.step = watched
    return steps


def fail(*_):
    raise ArithmeticError("broken")


def answer(engine, prompt, count=8):
    return list(engine.generate(RawPrompt(prompt), GenerationOptions(max_new_tokens=count), Event(), None))[-1].answer


@pytest.fixture
def architecture():
    return "llama"


@pytest.fixture
def engine(tmp_path, load, architecture):
    return load(tiny_gguf(tmp_path / "model.gguf", architecture), batch_size=4, max_context_len=400)


@both_kinds
def test_output_is_the_same_alone_in_a_batch_and_after_a_prefix_hit(engine):
    steps = watch_steps(engine)
    jobs = [Script(engine, range(start, start + length), range(6)) for start, length in [(0, 70), (9, 1), (5, 32)]]
    assert run(engine, *jobs) == [None] * 3
    assert steps.count((3, 1)) >= 5
    steps.clear()
    again = [Script(engine, [*range(66), 200, 201], range(6)), Script(engine, range(5, 37), range(6))]
    assert run(engine, *again) == [None] * 2
    reused = 16 if engine.runner.kv.is_recurrent else 31  # A state is kept only at a block's end.
    assert [job.cached_tokens for job in again] == [64, reused]
    assert steps[:2] == [(1, 4), (1, 32 - reused)]
    for job in (*jobs, *again):
        assert_as_alone(engine, job)


@both_kinds
def test_a_second_question_reuses_the_image_and_another_image_does_not(engine):
    def ask(image, question):
        job = Script(engine, [1] * 50 + [question] * 40, [])
        job.history[5:50] = [image] * 45
        run(engine, job)
        return job.cached_tokens

    assert [ask(-7, 2), ask(-7, 3), ask(-8, 3)] == [0, 48 if engine.runner.kv.is_recurrent else 50, 0]


@both_kinds
@pytest.mark.parametrize("seed", range(4))
def test_random_joins_cancels_and_failures(engine, monkeypatch, seed):
    monkeypatch.setattr(scheduler, "PREFILL_CHUNK", 16)
    choose, jobs, doomed, cancelled = random.Random(seed), [], set(), set()
    for _ in range(24):
        prompt = [choose.randrange(2)] * choose.choice([0, 20, 40]) + choose.sample(range(200), choose.randint(1, 30))
        jobs.append(Script(engine, prompt, choose.sample(range(200), choose.randint(0, 20))))

    def act(job):
        for _ in range(min(choose.randint(0, 2), len(later))):
            engine.scheduler.submit(later.pop())
        if choose.random() < 0.03:
            cancelled.add(victim := choose.choice(jobs))  # waiting, prefilling, decoding or finished
            victim.cancel.set()
        if choose.random() < 0.02:
            doomed.add(job)
            fail()

    later = jobs[2:]
    for job in jobs:
        job.actions = dict.fromkeys(range(22), act)
    errors = run(engine, *jobs[:2]) + [outcome(job) for job in jobs[2:]]
    assert engine.runner.kv.used_bytes == 0
    assert any(job.cached_tokens for job in jobs)
    for job, error in zip(jobs, errors, strict=True):
        assert isinstance(error, ArithmeticError) if job in doomed else error is None
        assert job in doomed | cancelled or len(job.logits) == len(job.answer) + 1
        if job.logits:
            assert_as_alone(engine, job)


def test_a_long_prompt_is_read_in_chunks_between_the_steps_of_others(engine):
    steps = watch_steps(engine)
    long = Script(engine, [7] * (scheduler.PREFILL_CHUNK + 30), [])
    run(engine, Script(engine, [1, 2], range(3)), long)
    assert steps[:4] == [(1, 2), (1, scheduler.PREFILL_CHUNK), (1, 1), (1, 30)]


def test_a_flow_of_short_requests_does_not_hold_up_a_running_answer(engine):
    steps = watch_steps(engine)
    run(engine, Script(engine, [1, 2], range(2)), *(Script(engine, [3, 4], []) for _ in range(20)))
    assert steps[:10].count((1, 1)) == 2


@both_kinds
def test_a_job_that_starts_over_gets_its_prompts_logits_again_beside_another(engine):
    def start_over(job):
        job.first_pass, job.logits, job.actions, job.starts_over = job.logits, [], {}, True

    again, other = Script(engine, range(40), [7, 8, 9], {2: start_over}), Script(engine, range(5, 25), range(9))
    assert run(engine, again, other) == [None, None]
    assert (len(again.first_pass), len(again.logits), again.cached_tokens) == (2, 4, 32)
    assert_as_alone(engine, again)
    assert_as_alone(engine, other)


def test_cancelling_frees_the_slot_at_once(engine):
    steps = watch_steps(engine)
    first = Script(engine, [1, 2], range(50), {2: lambda job: job.cancel.set()})
    run(engine, first, *(Script(engine, [1, 2], range(3)) for _ in range(3)), Script(engine, [1, 2, 3], []))
    assert steps[4:6] == [(4, 1), (1, 3)]


def test_a_failing_step_fails_only_its_own_jobs(engine):
    step = engine.runner.step
    engine.runner.step = lambda first, rows, *rest: fail() if rows.shape[1] == 3 else step(first, rows, *rest)
    good = Script(engine, [1, 2], range(5))
    assert [type(error) for error in run(engine, good, Script(engine, [1, 2, 3], []))] == [type(None), ArithmeticError]
    assert len(good.logits) == 6


def test_an_internal_error_is_named_and_leaves_nobody_waiting(engine):
    engine.scheduler._retire = fail
    assert all("broken" in str(error) for error in run(engine, Script(engine, [1], []), Script(engine, [1], [])))
    with pytest.raises(VlmError, match="broken"):
        answer(engine, "more")


def test_threads_share_one_engine(engine):
    prompts = [f"question {index}" * (index + 1) for index in range(10)]
    alone = [answer(engine, prompt).text for prompt in prompts]
    with ThreadPoolExecutor(10) as pool:
        assert [each.text for each in pool.map(lambda prompt: answer(engine, prompt), prompts)] == alone
    assert len(set(alone)) > 1


@pytest.mark.parametrize("by_event", [True, False])
def test_a_stream_is_cancelled_by_its_event_or_by_closing_it(engine, by_event):
    cancel, step, calls = Event(), engine.runner.step, []
    engine.runner.step = lambda *given: (calls.append(1), len(calls) > 8 and cancel.wait(60), step(*given))[-1]
    chunks = engine.generate(RawPrompt("hello"), GenerationOptions(max_new_tokens=300), cancel, None)
    next(chunks)
    if by_event:
        cancel.set()
        assert list(chunks)[-1].answer.finish_reason == "cancelled"
    else:
        chunks.close()
        assert cancel.is_set()
    answer(engine, "next", 1)
    assert len(calls) <= 10 and engine.runner.kv.used_bytes == 0


@both_kinds
def test_closing_fails_unfinished_work_and_frees_the_session_and_caches(engine):
    session = weakref.ref(engine.runner.session)
    jobs = [Script(engine, range(40), range(9), {3: lambda job: engine.close()}) for _ in range(6)]
    assert all("has been closed" in str(error) for error in run(engine, *jobs))
    engine.scheduler.close()
    assert session() is None
    assert engine.runner.kv.used_bytes == engine.scheduler.prefixes.used_bytes == 0
    with pytest.raises(VlmError, match="has been closed"):
        answer(engine, "more")


def test_a_closed_engine_does_not_wait_for_the_garbage_collector(tmp_path, own_home):
    engine = open_engine(tiny_gguf(tmp_path / "model.gguf"))
    answer(engine, "hello")
    engine.close()
    runner = weakref.ref(engine.runner)
    del engine
    assert runner() is None


def test_a_forgotten_engine_is_freed(tmp_path, own_home):
    engine = open_engine(tiny_gguf(tmp_path / "model.gguf"))
    answer(engine, "hello")
    session = weakref.ref(engine.runner.session)
    del engine
    gc.collect()
    assert session() is None


@both_kinds
def test_forward_gives_every_position_across_chunks(engine):
    tokens = tuple(index % 250 for index in range(scheduler.PREFILL_CHUNK + 5))
    logits = engine.forward(RawPrompt(tokens), "logits")
    assert relative_error(logits, stepwise_logits(engine, tokens, len(tokens))) < FLOAT32_ERROR
    hidden = engine.forward(RawPrompt(engine.runner.embed(np.array(tokens))), "hidden")
    assert relative_error(hidden @ engine.file.tensor("output.weight").floats().T, logits) < FLOAT32_ERROR


def test_the_context_is_used_to_its_end_and_no_further(engine):
    last = answer(engine, (5,) * 398)
    assert (last.completion_tokens, last.finish_reason) == (2, "length")
    with pytest.raises(ContextOverflowError):
        answer(engine, (5,) * 400)
    with pytest.raises(InputError, match="empty"):
        answer(engine, "")


def test_the_context_is_bounded_by_default_and_by_the_model(tmp_path, load):
    path = tiny_gguf(tmp_path / "model.gguf", metadata={"llama.context_length": 10_000})
    assert load(path).context_length == DEFAULT_CONTEXT
    with pytest.raises(InputError, match="10000 tokens"):
        load(path, max_context_len=10_001)


@pytest.mark.linux
def test_closing_closes_the_model_file(engine):
    def is_open():
        return engine.file.path in [path.resolve() for path in Path("/proc/self/fd").iterdir()]

    assert is_open()
    engine.close()
    assert not is_open()
    with pytest.raises(VlmError, match="closed"):
        answer(engine, "more")
