from pathlib import Path

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from gguf import quants

from tests.tiny_gguf import random_tensor, relative_error, stepwise_logits, tiny_gguf
from vlm_pipeline.decoders.gguf.graph import matmul
from vlm_pipeline.decoders.gguf.graph.matmul import repack
from vlm_pipeline.errors import ModelError
from vlm_pipeline.gguf_format.blocks import FORMATS
from vlm_pipeline.gguf_format.reader import GgufFile, Tensor

ROWS, COLUMNS = 3, 512


def weights_of(blocks):
    """Read from the packed bytes, as the operator does."""
    codes = blocks.packed()
    if blocks.bits == 4:
        codes = np.stack([codes & 15, codes >> 4], axis=-1).reshape(blocks.codes.shape)
    weights = (codes.astype(np.float32) - 2 ** (blocks.bits - 1)) * blocks.scales[..., None]
    return (weights if blocks.offsets is None else weights + blocks.offsets[..., None]).reshape(ROWS, -1)


@pytest.mark.parametrize("kind", FORMATS, ids=lambda kind: kind.name)
def test_repacking_rounds_nothing(kind):
    tensor, raw = random_tensor(kind, ROWS, COLUMNS)
    np.testing.assert_array_equal(weights_of(repack(tensor, raw).widened()), quants.dequantize(raw, kind))


def test_other_types_are_rounded_to_8_bits():
    tensor, raw = random_tensor(Type.Q3_K, ROWS, COLUMNS)
    assert 0 < relative_error(weights_of(repack(tensor, raw)), quants.dequantize(raw, Type.Q3_K)) < 0.01


def test_blocks_that_share_scales_are_joined():
    tensor, raw = random_tensor(Type.Q8_0, ROWS, COLUMNS)
    assert repack(tensor, raw).widened().codes.shape[-1] == 32
    pairs = raw.reshape(-1, 2, 34)
    pairs[:, 1, :2] = pairs[:, 0, :2]
    joined = repack(tensor, raw).widened()
    assert joined.codes.shape[-1] == 64
    np.testing.assert_array_equal(weights_of(joined), quants.dequantize(raw, Type.Q8_0))


def test_a_type_that_cannot_be_dequantised_is_named():
    with pytest.raises(ModelError, match="type I8"):
        repack(Tensor("w", Type.I8, (1, 32), Path("w.gguf"), 0), np.zeros((1, 32), np.uint8))


@pytest.mark.usefixtures("each_kernels")
@pytest.mark.parametrize(
    ("kind", "bound"), [(Type.F16, 1e-5), (Type.BF16, 1e-5), (Type.Q8_0, 0.05), (Type.Q4_0, 0.05), (Type.Q5_1, 0.05)]
)
def test_matrices_cut_into_pieces_give_the_logits_of_their_widened_weights(tmp_path, load, monkeypatch, kind, bound):
    path = tiny_gguf(tmp_path / "rounded.gguf", kind=kind)
    widened = {name: tensor.floats() for name, tensor in GgufFile(path).tensors.items()}
    expected = stepwise_logits(load(tiny_gguf(tmp_path / "widened.gguf", tensors=widened)), range(20), 17)
    monkeypatch.setattr(matmul, "PIECE_WEIGHTS", 1)
    monkeypatch.setattr(matmul, "HALF_PIECE_WEIGHTS", 1)
    assert relative_error(stepwise_logits(load(path), range(20), 17), expected) < bound
