import numpy as np
import pytest

from tests.kernels.processor import OWN_KERNELS, USABLE_KERNELS
from vlm_pipeline.kernels.library import own_kernels
from vlm_pipeline.runtime.graph import Graph
from vlm_pipeline.runtime.sessions import open_session


@pytest.fixture(autouse=True)
def has_own_kernels():
    if not USABLE_KERNELS:
        pytest.skip("these kernels are for x86-64 with AVX2, and for ARM64")
    kernels = own_kernels()
    assert kernels.description == USABLE_KERNELS[0]


@pytest.fixture(params=OWN_KERNELS)
def each_own_kernels(request, monkeypatch):
    monkeypatch.setenv("VLM_KERNELS", request.param)


@pytest.fixture
def compiled(tmp_path):
    """Turns what builds a graph's output from its input into a function of (batch, tokens, width) floats."""

    def compile_graph(build, threads=2):
        with Graph(tmp_path / "graph.onnx", single_file=True) as graph:
            x = graph.input("x", np.float32, ["batch", "tokens", "inputs"])
            graph.output(build(graph, x), "y", ["batch", "tokens", "outputs"])
        session = open_session(tmp_path / "graph.onnx", threads=threads, operators=own_kernels().library)
        return lambda x: session.run(None, {"x": np.ascontiguousarray(x, np.float32)})[0]

    return compile_graph
