"""The matmul kernels beside NumPy in float64."""

from pathlib import Path

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from gguf import quants

from tests.kernels.processor import HAS_AVX512, IS_ARM
from tests.tiny_gguf import random_tensor, relative_error, write_gguf
from vlm_pipeline.decoders.gguf.graph.matmul import _packed_matmul, fused_matmul
from vlm_pipeline.gguf_format.blocks import FORMATS, HALF_TYPES
from vlm_pipeline.gguf_format.reader import GgufFile, Tensor
from vlm_pipeline.kernels.operators import PREFILL_TOKENS, Prologue

pytestmark = pytest.mark.usefixtures("each_own_kernels")

ONE_OF_EACH_KERNEL = [1, 7, PREFILL_TOKENS + 1]
every_type = pytest.mark.parametrize("kind", FORMATS, ids=lambda kind: kind.name)
every_kernel = pytest.mark.parametrize("tokens", ONE_OF_EACH_KERNEL)


def bound(tokens):
    """Rounding activations to 8 bits, as llama.cpp and the kernels for ARM do, gives 5e-3."""
    return 0.012 if IS_ARM else 1e-4 if tokens < PREFILL_TOKENS else 1e-3


def normal(*shape):
    return np.random.default_rng(1).standard_normal(shape, np.float32)


@pytest.fixture
def product(compiled):
    """The kernel, and the weights that it should be multiplying by."""

    def make(tensor, raw, threads=2):
        run = compiled(lambda graph, x: _packed_matmul(graph, x, tensor, raw), threads)
        return run, quants.dequantize(raw, tensor.type).astype(np.float64).T

    return make


def quantised(weights, kind=Type.Q8_0):
    return Tensor("w", kind, weights.shape, Path("w.gguf"), 0), quants.quantize(np.float32(weights), kind)


@every_type
@pytest.mark.parametrize(("rows", "groups"), [(1, 1), (32, 3), (83, 9), (48, 67)])
def test_every_type_and_shape(product, kind, rows, groups):
    columns = min(groups * FORMATS[kind].group, 2304)
    run, weights = product(*random_tensor(kind, rows, columns))
    for tokens in (*range(1, 15), PREFILL_TOKENS - 1, PREFILL_TOKENS, 47, 256, 531):
        x = normal(1, tokens, columns)
        # Against the size of a typical result: a single output may be near zero by chance.
        errors = np.abs(run(x) - x @ weights) / np.linalg.norm(weights, axis=0)
        assert errors.max() < 5 * bound(tokens) and np.sqrt(np.mean(errors**2)) < bound(tokens), tokens


@every_type
def test_a_single_input_reads_back_the_exact_weights(product, kind):
    run, weights = product(*random_tensor(kind, 20, 256))
    read = np.concatenate([run(rows[None])[0] for rows in np.split(np.eye(256), 16)])
    np.testing.assert_allclose(read, weights, rtol=0, atol=3e-7 * np.abs(weights).max())


@every_type
def test_neighbours_and_threads_do_not_change_a_bit(product, kind):
    tensor, x = random_tensor(kind, 70, 1280), normal(1, 300, 1280)
    run, on_one_thread = product(*tensor)[0], product(*tensor, threads=1)[0]
    alone = np.concatenate([on_one_thread(x[:, [token]]) for token in range(16)], axis=1)
    np.testing.assert_array_equal(run(x[0, :16, None]), alone[0, :, None])
    np.testing.assert_array_equal(run(x)[:, 101:150], on_one_thread(x[:, 101:150]))


@every_type
@pytest.mark.skipif(not HAS_AVX512, reason="this processor lacks AVX-512 VNNI, and QEMU does not emulate it")
@pytest.mark.parametrize("each_own_kernels", ["auto", "avx512"], indirect=True)
def test_avx512_and_amx_give_the_same_bits_as_avx2(product, kind, monkeypatch):
    tensor, x = random_tensor(kind, 70, 1280), normal(1, 301, 1280)
    run = product(*tensor)[0]
    monkeypatch.setenv("VLM_KERNELS", "avx2")
    with_avx2 = product(*tensor, threads=1)[0]
    for tokens in (1, 13, 301):
        np.testing.assert_array_equal(run(x[:, :tokens]), with_avx2(x[:, :tokens]))


@every_kernel
@pytest.mark.parametrize("kind", [Type.Q8_0, Type.Q4_0, Type.Q5_1], ids=lambda kind: kind.name)
@pytest.mark.parametrize("columns", [32, 16384])
def test_nothing_overflows_when_inputs_line_up_with_weights(product, kind, tokens, columns):
    signs = np.sign(normal(4, columns))
    run, weights = product(*quantised(np.vstack([np.ones(columns), -np.ones(columns), *signs] * 6), kind))
    x = np.resize(weights.T, (1, tokens, columns))
    assert relative_error(run(x), x @ weights) < 5e-3  # equal values all round the same way


@every_kernel
def test_an_outlier_costs_less_than_the_weights_own_rounding(product, tokens):
    exact, x = normal(64, 1536), normal(1, tokens, 1536)
    x[..., 5] = 20_000  # as a model's first token has
    run, weights = product(*quantised(exact))
    assert relative_error(run(x), x @ weights) < relative_error(x @ weights, x @ exact.T) / (1 if IS_ARM else 2)


@every_kernel
@pytest.mark.parametrize("size", [1e-15, 1e15])
def test_the_scale_of_the_inputs_does_not_matter(product, tokens, size):
    run, weights = product(*quantised(normal(64, 96)))
    x = normal(1, tokens, 96) * np.float32(size)
    assert relative_error(run(x), x @ weights) < bound(tokens)


@pytest.mark.parametrize("tokens", ONE_OF_EACH_KERNEL[1:])
def test_zeros_stay_zeros_and_a_broken_token_stays_broken_by_itself(product, tokens):
    exact, x = normal(40, 96), normal(1, tokens, 96)
    exact[3] = 0
    run, _ = product(*quantised(exact))
    before = run(x)
    x[0, 0], x[0, 2, 17], x[0, 4, 90] = 0, np.nan, np.inf
    after = run(x)[0]
    assert not after[0].any() and not before[..., 3].any()
    assert np.isnan(after[[2, 4]]).all()
    np.testing.assert_array_equal(after[[1, 3, 5, 6]], before[0, [1, 3, 5, 6]])


@pytest.mark.parametrize("kind", HALF_TYPES, ids=lambda kind: kind.name)
@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (32, 96), (83, 1001)])
def test_16_bit_weights_are_exact_whatever_the_neighbours(product, kind, rows, columns):
    exact = normal(rows, columns) * np.geomspace(1e-7, 1e3, rows)[:, None]  # from F16's denormals upwards
    tensor, raw = quantised(exact, kind)
    run, weights = product(tensor, raw.view(np.uint8))
    np.testing.assert_array_equal(run(np.eye(columns)[None])[0], weights)
    x = normal(2, 20, columns)
    whole = run(x)
    assert (np.abs(whole - x @ weights) <= 1e-5 * (np.abs(x) @ np.abs(weights))).all()
    for tokens in range(1, 8):
        np.testing.assert_array_equal(run(x[1:, 3 : 3 + tokens]), whole[1:, 3 : 3 + tokens])


@pytest.fixture
def without_product(compiled):
    """What an operator does around its product, seen through an identity matrix."""

    def make(prologue, adds_input=False):
        tensor, raw = quantised(np.eye(32), Type.F16)
        return compiled(
            lambda graph, x: _packed_matmul(graph, x, tensor, raw.view(np.uint8), prologue, x if adds_input else None)
        )

    return make


def test_swiglu(without_product):
    x = normal(2, 3, 64) * 8
    x[0, 0, :6], x[1, 2, 0] = [0, 88, -88, 1e30, -1e4, 100], np.nan
    gate, up = np.split(x.astype(np.float64), 2, axis=-1)
    expected = gate * np.exp(-np.logaddexp(0, -np.nan_to_num(gate))) * up
    np.testing.assert_allclose(without_product([Prologue.SWIGLU])(x), expected @ np.eye(32), rtol=2e-6, atol=1e-20)


@pytest.mark.parametrize("adds_input", [False, True])
def test_the_norm_and_the_residual(without_product, adds_input):
    x, weights = normal(2, 4, 32) * np.float32([0, 1e-3, 1, 1e6])[:, None], normal(32)
    expected = x / np.sqrt(np.mean(np.float64(x) ** 2, axis=2, keepdims=True) + 1e-5) * weights + adds_input * x
    run = without_product([Prologue.RMS_NORM, 1e-5, *weights], adds_input)
    np.testing.assert_allclose(run(x), expected, rtol=1e-6, atol=1e-6)


@every_kernel
@pytest.mark.parametrize("kinds", [[Type.Q8_0], [Type.Q4_0, Type.Q8_0]], ids=["one type", "two"])
@pytest.mark.parametrize("rows", [32, 40])
def test_a_residual_is_added_once_however_the_weights_are_cut(compiled, tmp_path, tokens, kinds, rows):
    weights, x = normal(rows, 64) / 8, normal(1, tokens, 64)
    files = [
        GgufFile(write_gguf(tmp_path / f"{kind}.gguf", "llama", {}, {"w.weight": weights}, kind)) for kind in kinds
    ]
    tensors = [file.tensors["w.weight"] for file in files]
    residual = normal(1, tokens, rows * len(kinds))

    def build(graph, x):
        return fused_matmul(graph, x, tensors, [Prologue.RMS_NORM, 0, *np.ones(64)], graph.op("Identity", residual))

    normed = x / np.sqrt(np.mean(x * x, axis=2, keepdims=True))
    expected = residual + normed @ np.vstack([each.floats() for each in tensors]).T
    assert relative_error(compiled(build)(x), expected) < bound(tokens)
