import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from tests.tiny_gguf import tiny_gguf
from vlm_pipeline.decoders.gguf.graph import placement
from vlm_pipeline.decoders.gguf.graph.compiler import compile_for_gpu
from vlm_pipeline.decoders.gguf.graph.paged_attention import FusedAttention
from vlm_pipeline.decoders.gguf.graph.placement import GIB, RESERVED_BYTES, gpu_layer_count, layers_that_fit
from vlm_pipeline.errors import InputError
from vlm_pipeline.gguf_format.reader import GgufFile
from vlm_pipeline.options.model import ModelOptions
from vlm_pipeline.runtime.devices import CPU, CUDA
from vlm_pipeline.runtime.progress import silent

CONTEXT = 100
LAYER, HEAD = 296_000 + CONTEXT * 512, 71_000  # bytes of the tiny float32 model and its cache, rounded up


@pytest.fixture(autouse=True)
def with_float16(monkeypatch):
    monkeypatch.setattr(placement, "has_float16", lambda provider: True)


@pytest.fixture
def count(tmp_path, monkeypatch):
    file = GgufFile(tiny_gguf(tmp_path / "model.gguf", layers=4))

    def count(free=None, provider=CUDA, **options):
        monkeypatch.setattr(placement, "free_gpu_bytes", lambda provider: free)
        return gpu_layer_count(file, CONTEXT, provider, ModelOptions.of(options))

    return count


def test_free_memory_decides_less_a_reserve(count):
    assert [count(RESERVED_BYTES + HEAD + layers * LAYER) for layers in (0, 1, 3, 9)] == [0, 1, 3, 4]
    assert count(RESERVED_BYTES + LAYER) == count(0) == 0
    assert count(None) == 4


def test_options_override_free_memory(count):
    assert [count(0, gpu_layers=layers) for layers in (0, 2, 99)] == [0, 2, 4]
    assert count(0, gpu_memory=(HEAD + 2 * LAYER) / GIB) == 2


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"gpu_layers": 1, "gpu_memory": 1.0}, "only one"),
        ({"provider": CPU, "gpu_layers": 1}, "need a GPU"),
        ({"provider": CPU, "gpu_memory": 1.0}, "need a GPU"),
        ({"free": 0, "device": "cuda"}, "Not one decoder layer fits"),
    ],
)
def test_what_cannot_be_honoured_is_refused(count, options, named):
    with pytest.raises(InputError, match=named):
        count(**options)


@pytest.mark.parametrize("kind", [Type.F16, Type.Q8_0, Type.Q4_0, Type.Q5_1])
def test_the_estimate_is_the_size_of_the_compiled_weights(tmp_path, own_home, kind):
    file = GgufFile(tiny_gguf(tmp_path / "model.gguf", kind=kind, width=256))
    graph = compile_for_gpu(
        file, None, silent, 0, placement.gpu_target(file, CUDA), FusedAttention(4, 2, 64, np.float16)
    )
    compiled = sum(path.stat().st_size for path in graph.parent.iterdir())
    assert sum(placement.layer_bytes(file, 0, CUDA)) == pytest.approx(compiled, rel=0.05)


def test_the_last_layers_go_to_the_gpu():
    assert layers_that_fit([1, 9, 2, 3], 6) == 2
