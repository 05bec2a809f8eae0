"""Whether this CPU multiplies unsigned by signed bytes exactly."""

from functools import cache
from pathlib import Path

import numpy as np

from vlm_pipeline.runtime.graph import Graph
from vlm_pipeline.runtime.sessions import open_session
from vlm_pipeline.storage.cache import derived

SIZE = 64


@cache
def signed_products_are_exact(scratch: Path) -> bool:
    """x86 without VNNI adds pairs of products in 16 bits, which saturates. Asking the kernel beats CPU flags."""

    def build(folder: Path) -> None:
        with Graph(folder / "probe.onnx", single_file=True) as graph:
            codes = graph.input("codes", np.uint8, [SIZE, SIZE])
            product = graph.contrib("MatMulIntegerToFloat", codes, np.full((SIZE, SIZE), 127, np.int8), 1.0, 1.0)
            graph.output(product, "product", [SIZE, SIZE])

    session = open_session(derived(scratch / "probe", "1", build) / "probe.onnx", threads=1)
    (product,) = session.run(None, {"codes": np.full((SIZE, SIZE), 255, np.uint8)})
    return bool(np.all(product == 255 * 127 * SIZE))
