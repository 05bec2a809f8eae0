import numpy as np
import pytest

from vlm_pipeline.decoders.gguf.sampling.sampler import REPEAT_WINDOW, Sampler
from vlm_pipeline.errors import VlmError
from vlm_pipeline.options.generation import GenerationOptions


def draws(logits, count, recent=(), **options):
    sampler = Sampler(GenerationOptions(**{"seed": 0} | options), recent)
    return [sampler.choose(np.array(logits, dtype=np.float32)) for _ in range(count)]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"temperature": 0}, [0, 1, 0, 0]),
        ({"temperature": 1e-320}, [0, 1, 0, 0]),
        ({}, [15, 50, 5, 30]),
        ({"temperature": 0.5}, [15**2, 50**2, 5**2, 30**2]),
        ({"top_k": 2}, [0, 50, 0, 30]),
        ({"top_k": 99}, [15, 50, 5, 30]),
        ({"top_p": 0.81}, [15, 50, 0, 30]),
        ({"top_p": 0}, [0, 1, 0, 0]),
        ({"top_k": 2, "top_p": 0.6}, [0, 1, 0, 0]),
        ({"min_p": 0.2}, [15, 50, 0, 30]),
        ({"min_p": 1}, [0, 1, 0, 0]),
    ],
)
def test_the_distribution(options, expected):
    tokens = draws(np.log([0.15, 0.5, 0.05, 0.3]), 2000, **{"temperature": 1} | options)
    shares, expected = np.bincount(tokens, minlength=4) / 2000, np.array(expected) / sum(expected)
    assert shares == pytest.approx(expected, abs=0.035)
    assert list(shares > 0) == list(expected > 0)


def test_a_wide_nucleus():
    assert 450 < max(draws(np.linspace(0, -0.001, 1000), 300, temperature=1, top_p=0.5)) < 501


def test_a_seed_repeats():
    runs = [draws(np.zeros(50), 20, temperature=1, seed=seed) for seed in (-1, -1, 2**70, None, None)]
    assert runs[0] == runs[1]
    assert len(set(map(tuple, runs))) == 4


def test_penalties():
    assert draws([3, 2, 0], 3, repeat_penalty=2) == [0, 1, 0]
    assert draws([-1, -1.5], 2, repeat_penalty=2) == [0, 1]
    assert draws([3, 2.5, 0], 4, recent=[0], presence_penalty=1) == [0, 1, 0, 0]
    assert draws([3, 1.5, 0], 4, frequency_penalty=1) == [0, 0, 1, 0]


def test_the_repeat_penalty_forgets():
    assert draws([3, 2, 0], 1, recent=[0] + [2] * (REPEAT_WINDOW - 1), repeat_penalty=2) == [1]
    assert draws([3, 2, 0], 1, recent=[0] + [2] * REPEAT_WINDOW, repeat_penalty=2) == [0]


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("tau", [2, 5])
def test_mirostat_holds_its_surprise(version, tau):
    logits = -1.1 * np.log(np.arange(1, 2001))  # 7 bits when sampled whole
    tokens = draws(logits, 1200, temperature=1, mirostat=version, mirostat_tau=tau)
    shares = np.unique(tokens[200:], return_counts=True)[1] / 1000
    assert -(shares @ np.log2(shares)) == pytest.approx(tau, abs=0.4)


@pytest.mark.filterwarnings("error")
def test_a_barred_token_is_never_chosen():
    rng = np.random.default_rng(0)
    for _ in range(400):
        logits = rng.normal(size=40) * rng.choice([0, 1, 1000])
        logits[rng.permutation(40)[: rng.integers(30, 40)]] = -np.inf
        ranges = {"temperature": [0, 0.1, 1, 1e30], "top_k": [0, 1, 20], "top_p": [0, 0.999999, 1]}
        ranges |= {"mirostat": [0, 1, 2], "mirostat_tau": [0, 5, 1e6], "mirostat_eta": [0.1, 1e6]}
        options = {name: rng.choice(values).item() for name, values in ranges.items()}
        assert np.isfinite(logits[draws(logits, 4, repeat_penalty=1.3, **options)]).all()


@pytest.mark.parametrize("logits", [[9, np.nan], [0, np.inf], [-np.inf, -np.inf]])
@pytest.mark.parametrize("temperature", [0, 1])
def test_broken_logits_are_an_error(logits, temperature):
    with pytest.raises(VlmError, match="not finite"):
        draws(logits, 1, temperature=temperature)
