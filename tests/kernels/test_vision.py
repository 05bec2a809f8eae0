"""The encoder's kernels beside plain NumPy."""

import math

import numpy as np
import pytest

from tests.tiny_gguf import relative_error
from vlm_pipeline.encoders.vision_tower.calibration import Range
from vlm_pipeline.encoders.vision_tower.fused import EXACT_GELU, FusedLayers, fits_kernels
from vlm_pipeline.encoders.vision_tower.weights import Linear, Norm, TransformerBlock
from vlm_pipeline.kernels.library import own_kernels

pytestmark = pytest.mark.usefixtures("each_own_kernels")

TOKENS = (1, 7, 9, 65, 196, 257)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def layer(name, outputs, inputs):
    return Linear(name, normal(outputs, inputs) / math.sqrt(inputs), normal(outputs))


def applied(x, linear):
    return x @ linear.weight.T + linear.bias


def normed(x, norm):
    x = x if norm.rms else x - x.mean(axis=1, keepdims=True)
    return x / np.sqrt((x * x).mean(axis=1, keepdims=True) + norm.epsilon) * norm.weight + norm.bias


def gelu(x, tanh):
    curve = (
        np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)) if tanh else np.vectorize(math.erf)(x / math.sqrt(2))
    )
    return x * (1 + curve) / 2


def attention(joined, heads):
    queries, keys, values = joined.astype(float).reshape(len(joined), 3, heads, -1).transpose(1, 2, 0, 3)
    scores = queries @ keys.swapaxes(1, 2) / math.sqrt(keys.shape[2])
    weights = np.exp(scores - scores.max(axis=2, keepdims=True))
    return (weights / weights.sum(axis=2, keepdims=True) @ values).swapaxes(0, 1).reshape(len(joined), -1)


@pytest.fixture
def fused(compiled):
    """Like `compiled`, for (tokens, width) floats and layers whose inputs were seen between -1 and 1."""

    def compile_layers(build, *linears, threads=2):
        ranges = {each.name: Range(*np.float32([[-1], [1], [0]]) * np.ones_like(each.weight[0])) for each in linears}

        def graph_of(graph, x):
            layers = FusedLayers(graph, ranges, saturates=own_kernels().saturates)
            return graph.op("Unsqueeze", build(layers, graph.op("Squeeze", x, [0])), [0])

        run = compiled(graph_of, threads)
        return lambda x: run(x[None])[0]

    return compile_layers


@pytest.mark.parametrize(("inputs", "outputs", "rms"), [(32, 32, False), (96, 160, True), (1184, 64, False)])
def test_a_norm_and_a_linear_layer(fused, inputs, outputs, rms):
    linear, norm = layer("a", outputs, inputs), Norm(1 + normal(inputs) / 8, normal(inputs, seed=1) / 8, 1e-5, rms)
    run = fused(lambda layers, x: layers.normed_linear(x, norm, linear), linear)
    for tokens in TOKENS:
        x = (normal(tokens, inputs) + 0.5) * np.logspace(-3, 3, tokens)[:, None]
        assert relative_error(run(x), applied(normed(x, norm), linear)) < (0.018 if own_kernels().saturates else 0.015)


def test_each_token_has_its_own_scale_and_gets_its_residual(fused):
    linear = layer("a", 64, 64)
    run = fused(lambda layers, x: layers.add_linear(x, x, linear), linear)
    x = normal(70, 64) * np.logspace(-4, 8, 70)[:, None]
    x[3] = 0
    assert max(map(relative_error, run(x), x + applied(x, linear))) < 0.02


def test_products_do_not_saturate(fused):
    """Eight neighbours' weights have every pattern of signs, and their inputs every pattern of least and most."""
    patterns = np.tile(np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1), 512).astype(np.float32)
    linear = Linear("a", 2 * patterns - 1, np.zeros(256, np.float32))
    run = fused(lambda layers, x: layers.add_linear(np.zeros((1, 256), np.float32), x, linear), linear)
    patterns[:, 0] = 0
    assert np.abs(run(patterns) - applied(patterns, linear)).max() < 0.02 * 4096


@pytest.mark.parametrize("share", [0.05, 0.3, 1])
def test_a_token_that_is_parallel_to_its_weights_does_not_overflow(fused, share):
    """That is the greatest sum that their lengths allow."""
    rows = normal(64, 256) * (np.random.default_rng(0).random((64, 256)) < share)
    linear = Linear("a", np.vstack([rows, -np.abs(rows)]), np.zeros(128, np.float32))
    run = fused(lambda layers, x: layers.add_linear(np.zeros((1, 128), np.float32), x, linear), linear)
    x = linear.weight / np.linalg.norm(linear.weight, axis=0).clip(0.01)  # Smoothing then makes them parallel.
    np.testing.assert_allclose(run(x).diagonal(), applied(x, linear).diagonal(), rtol=0.03)


@pytest.mark.parametrize(("width", "inner", "tanh"), [(32, 32, True), (64, 544, False), (96, 1024, True)])
def test_the_feed_forward_across_chunks(fused, width, inner, tanh):
    up, down, norm = (
        layer("up", inner, width),
        layer("down", width, inner),
        Norm(normal(width), normal(width) / 8, 1e-6),
    )
    up.bias[:2] = 12, -12  # beyond the gate's reach
    block = TransformerBlock(attention_norm=norm, qkv=up, out=up, feed_forward_norm=norm, up=up, down=down)
    run, alone = (
        fused(lambda layers, x: layers.add_feed_forward(x, block, tanh=tanh), up, down, threads=n) for n in (3, 1)
    )
    for x in (normal(tokens, width) for tokens in TOKENS):
        assert relative_error(run(x) - x, applied(gelu(applied(normed(x, norm), up), tanh), down)) < 0.025
        np.testing.assert_array_equal(run(x)[:1], alone(x[:1]))


def test_the_series_for_the_exact_gelu():
    x = np.linspace(-7, 7, 1001)
    assert np.abs(x / (1 + np.exp(-x * np.polyval(EXACT_GELU[::-1], x * x))) - gelu(x, tanh=False)).max() < 3e-5


@pytest.mark.parametrize(("heads", "size"), [(4, 8), (2, 64), (4, 72), (2, 80), (1, 128)])
def test_attention_across_blocks_of_keys(fused, heads, size):
    assert fits_kernels(heads * size, heads)
    run = fused(lambda layers, x: layers.attend(x, None, heads))
    for tokens in (*TOKENS, 128, 129):
        joined = normal(tokens, 3 * heads * size)
        joined[:, heads * size :] += normal(2 * heads * size) * np.repeat([30, 0.3], heads * size)
        assert relative_error(run(joined), attention(joined, heads)) < 0.03


def test_attention_with_codes_at_their_limits_and_with_none(fused):
    run = fused(lambda layers, x: layers.attend(x, None, 1))
    joined = np.where(np.arange(300) % 3, 1, -1)[:, None] * np.repeat(np.float32([0.1, 1, 1]), 64)
    assert relative_error(run(joined), attention(joined, 1)) < 0.02
    assert relative_error(run(joined * 1e4), attention(joined * 1e4, 1)) < 0.02
    assert relative_error(run(np.ones((37, 192))), np.ones((37, 64))) < 1e-6


@pytest.mark.parametrize("neighbours", [1, 4, 40])
def test_attention_to_neighbours_with_the_same_large_keys_and_values(fused, neighbours):
    signs = np.sign(normal(200 // neighbours, 64)).repeat(neighbours, axis=0)
    joined = np.hstack([2 * signs, signs, signs])
    assert relative_error(fused(lambda layers, x: layers.attend(x, None, 1))(joined), attention(joined, 1)) < 0.03


def test_keys_that_are_all_alike_get_equal_weights(fused):
    joined = normal(37, 192)
    joined[:, 64:128] = 3
    assert relative_error(fused(lambda layers, x: layers.attend(x, None, 1))(joined), attention(joined, 1)) < 0.03
