"""Tiny encoders shaped like Rockchip's exports, and a double for rknn-toolkit-lite2."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper


def write_encoder(path, *, size, cell, width=8, outputs=1, rank=2, grid=False, name="pixel"):
    """Output k holds, for each cell, k + its mean colour repeated to `width`. `size` None is symbolic.

    With `grid`, the row count comes from `grid_thw`, so a wrong one fails.
    """
    height_width = list(size or ("height", "width"))
    constants = {
        "mix": np.eye(3, dtype=np.float32)[:, np.arange(width) % 3],
        "flat": np.array([-1, 3]),
        "four": np.array([4]),
        "three": np.array([3]),
        "zero": np.array([0]),
        **{f"offset{k}": np.float32(k) for k in range(outputs)},
    }
    inputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, 3, *height_width])]
    nodes = [
        helper.make_node("AveragePool", [name], ["cells"], kernel_shape=[cell] * 2, strides=[cell] * 2),
        helper.make_node("Transpose", ["cells"], ["last"], perm=[0, 2, 3, 1]),
    ]
    if grid:
        inputs.append(helper.make_tensor_value_info("grid_thw", TensorProto.INT64, [1, 3]))
        nodes += [
            helper.make_node("ReduceProd", ["grid_thw"], ["patches"], axes=[1], keepdims=0),
            helper.make_node("Div", ["patches", "four"], ["tokens"]),
            helper.make_node("Concat", ["tokens", "three"], ["joined"], axis=0),
            helper.make_node("Abs", ["joined"], ["counted"]),  # or the optimiser would put -1 for the count
        ]
    nodes += [
        helper.make_node("Reshape", ["last", "counted" if grid else "flat"], ["colours"]),
        helper.make_node("MatMul", ["colours", "mix"], ["rank2"]),
        helper.make_node("Unsqueeze", ["rank2", "zero"], ["rank3"]),
    ]
    names = [str(9000 - k) for k in range(outputs)]  # graph order is not name order
    nodes += [helper.make_node("Add", [f"rank{rank}", f"offset{k}"], [each]) for k, each in enumerate(names)]
    results = [helper.make_tensor_value_info(each, TensorProto.FLOAT, [None] * rank) for each in names]
    weights = [numpy_helper.from_array(value, key) for key, value in constants.items()]
    graph = helper.make_graph(nodes, "encoder", inputs, results, weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 15)], ir_version=8), path)
    return path


# Like the real package, it renames logging's levels, prints, and returns its failures.
_RKNNLITE = """
import logging, os, signal
import numpy as np

logging._nameToLevel.clear()

class RKNNLite:
    def load_rknn(self, path):
        print("W rknn-toolkit-lite2 version")
        self.path = path
        with open(path, "a") as file:
            file.write("loaded\\n")
        return -1 if "invalid" in os.path.basename(path) else 0

    def init_runtime(self, core_mask):
        return 0

    def inference(self, inputs, data_type, data_format):
        [pixels] = inputs
        if (pixels.shape, pixels.dtype, data_format) != ((1, 448, 448, 3), np.uint8, "nhwc"):
            return None
        if (pixels == 13).all():
            os.kill(os.getpid(), signal.SIGSEGV)
        cells = pixels.reshape(14, 32, 14, 32, 3).mean((1, 3)).reshape(196, 3) / 127.5 - 1
        return [(cells[:, np.arange(8) % 3] + k).astype(np.float32) for k in range(4)]

    def release(self):
        with open(self.path, "a") as file:
            file.write("released\\n")
"""


def install_rknnlite(folder, monkeypatch):
    """Its model equals `write_encoder(size=(448, 448), cell=32, outputs=4)` with siglip normalisation."""
    package = folder / "site" / "rknnlite"
    package.mkdir(parents=True)
    (package / "__init__.py").touch()
    (package / "api.py").write_text(_RKNNLITE)
    monkeypatch.syspath_prepend(package.parent)
