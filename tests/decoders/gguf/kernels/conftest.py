from pathlib import Path

import numpy as np
import pytest

from vlm_pipeline.decoders.gguf.kernels.library import own_kernels
from vlm_pipeline.runtime.graph import Graph
from vlm_pipeline.runtime.sessions import open_session

CPU_INFO = Path("/proc/cpuinfo")


@pytest.fixture(scope="session", autouse=True)
def library():
    if not (CPU_INFO.exists() and "avx2" in CPU_INFO.read_text()):
        pytest.skip("these kernels are for Linux on x86-64 with AVX2")
    kernels = own_kernels()
    assert kernels.library, kernels.description
    return kernels.library


@pytest.fixture
def compiled(tmp_path, library):
    """Turns what builds a graph's output from its input into a function of (batch, tokens, width) floats."""

    def compile_graph(build, threads=2):
        with Graph(tmp_path / "graph.onnx", single_file=True) as graph:
            x = graph.input("x", np.float32, ["batch", "tokens", "inputs"])
            graph.output(build(graph, x), "y", ["batch", "tokens", "outputs"])
        session = open_session(tmp_path / "graph.onnx", threads=threads, operators=library)
        return lambda x: session.run(None, {"x": np.ascontiguousarray(x, np.float32)})[0]

    return compile_graph
