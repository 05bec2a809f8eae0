"""A draft changes how many steps an answer takes, and nothing else."""

from concurrent.futures import ThreadPoolExecutor
from itertools import takewhile

import pytest

from vlm_pipeline.kernels.library import own_kernels

QUESTION = "Write a story about a fox."


@pytest.fixture
def steps(model, monkeypatch):
    runner, sizes = model.pipeline.decoder.runner, []
    step = runner.step
    monkeypatch.setattr(
        runner, "step", lambda *given, **named: sizes.append(given[1].shape[1]) or step(*given, **named)
    )
    return sizes


def ask(model, **options):
    return model.ask(QUESTION, **{"max_new_tokens": 60, "logprobs": 0} | options)


def assert_close_until_they_part(drafted, plain):
    """ONNX Runtime's kernels round a longer step differently, which can tip a close choice of token."""
    shared = list(takewhile(lambda pair: pair[0].token == pair[1].token, zip(drafted, plain, strict=False)))
    assert shared
    assert max(abs(ours.logprob - theirs.logprob) for ours, theirs in shared) < 0.5


@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.8, "seed": 1, "repeat_penalty": 1.1}])
def test_right_spoilt_and_unrelated_drafts_give_the_same_answer(model, steps, sampling):
    plain = ask(model, **sampling)
    assert plain.completion_tokens > 30
    spoilt = " ".join("xylophone" if at % 7 == 6 else word for at, word in enumerate(plain.text.split(" ")))
    counts = []
    for draft in (f" {plain.text}", spoilt, "Nothing of the kind. " * 50):
        steps.clear()
        drafted = ask(model, draft=draft, **sampling)
        counts.append(len(steps))
        if own_kernels().library:
            assert (drafted.text, drafted.logprobs) == (plain.text, plain.logprobs)  # to the last bit
        else:
            assert_close_until_they_part(drafted.logprobs, plain.logprobs)
    if own_kernels().library:  # an answer that has parted from its draft gains nothing
        assert 3 * counts[0] < counts[2] and counts[1] < counts[2]


def test_limits_and_stop_strings_hold_inside_a_draft(model):
    whole = ask(model).text
    for options in ({"max_new_tokens": 17}, {"stop": whole[70:76]}):
        plain, drafted = ask(model, **options), ask(model, draft=whole, **options)
        assert (drafted.text, drafted.finish_reason) == (plain.text, plain.finish_reason)
        assert len(plain.text) < len(whole)


def test_drafted_and_plain_answers_share_a_batch(model):
    whole = ask(model).text
    with ThreadPoolExecutor(4) as pool:
        assert {each.text for each in pool.map(lambda draft: ask(model, draft=draft), [whole, "", whole[:80], ""])} == {
            whole
        }


def test_text_that_is_copied_from_the_prompt_is_drafted(model, steps):
    sentence = "The committee will meet on the second Tuesday of each month in the old library to review the accounts."
    answer = model.ask(f"{sentence}\nRepeat that sentence.", answer_start=sentence[:13], max_new_tokens=18)
    assert answer.text.startswith(sentence[:80]) and len(steps) < answer.completion_tokens - 4
