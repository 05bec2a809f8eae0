import numpy as np
import pytest

from vlm_pipeline.encoders.vision_tower.int8 import Int8Layers
from vlm_pipeline.encoders.vision_tower.weights import Linear


@pytest.mark.parametrize("inputs", [1, 2, 7, 64])
def test_neighbouring_products_fit_16_bits_where_they_have_to(inputs):
    weight = np.random.default_rng(0).standard_normal((500, inputs), np.float32)
    weight[0], weight[1] = 1, -1
    layer = Linear("layer", weight, np.zeros(500, np.float32))
    codes, steps, _ = Int8Layers(None, {}, saturates=True)._quantised(layer, np.zeros(inputs, np.float32))
    pairs = np.pad(codes.astype(int), ((0, inputs % 2), (0, 0))).reshape(-1, 2, 500)
    assert 255 * max(pairs.clip(min=0).sum(axis=1).max(), -pairs.clip(max=0).sum(axis=1).min()) < 2**15
    assert np.all(np.abs(codes * steps - weight.T) <= 0.501 * steps)
    assert np.all(steps <= 2.001 * np.abs(weight).max(axis=1) / 127)
