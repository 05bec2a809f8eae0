"""Qwen2.5-VL: RMS norms, gated feed-forward layers, and most blocks attend within windows."""

from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from vlm_pipeline.encoders.vision_tower.layers import Layers, Windows
from vlm_pipeline.encoders.vision_tower.weights import Norm, read_blocks
from vlm_pipeline.errors import ModelError
from vlm_pipeline.gguf_format import Floats
from vlm_pipeline.models.convert.checkpoint import Checkpoint
from vlm_pipeline.models.convert.tensors import Contents, with_qkv_apart
from vlm_pipeline.models.families.qwen_vl import BLOCK, EPSILON, VISUAL, QwenVl
from vlm_pipeline.runtime.graph import Value

NAMES = {
    BLOCK + r"mlp\.(gate|up|down)_proj": r"v.blk.\1.ffn_\2",
    VISUAL + r"merger\.ln_q": "v.post_ln",
    VISUAL + r"merger\.mlp\.(\d)": r"mm.\1",
}
WINDOW_PIXELS = 112  # the publisher's, for an mmproj that does not say


class Qwen25Vl(QwenVl):
    name = "Qwen2.5-VL"
    model_types = ("qwen2_5_vl",)
    projector = "qwen2.5vl_merger"
    architectures = ("qwen2vl",)
    fewest_tokens = 4
    vision_defaults: ClassVar[dict[str, Any]] = {
        "depth": 32,
        "intermediate_size": 3420,
        "num_heads": 16,
        "out_hidden_size": 3584,
        "patch_size": 14,
        "spatial_merge_size": 2,
        "window_size": WINDOW_PIXELS,
        "fullatt_block_indexes": [7, 15, 23, 31],
    }

    @classmethod
    def convert(cls, checkpoint: Checkpoint) -> Contents:
        vision = cls.vision_config(checkpoint)
        whole = vision["fullatt_block_indexes"]
        period = whole[0] + 1
        if whole != list(range(period - 1, vision["depth"], period)):
            raise ModelError(f"{checkpoint.folder} has irregular fullatt_block_indexes. Use a standard checkpoint.")
        settings = cls.settings(checkpoint) | {
            "image_size": 560,  # llama.cpp needs one, though views have any size
            "n_wa_pattern": period,
            "window_size": vision["window_size"],
        }
        entries = with_qkv_apart(checkpoint, cls.entries(checkpoint, NAMES).values())
        return Contents(cls.metadata(checkpoint, settings) | {"clip.use_silu": True}, entries)

    def feeds(self, pixels: Floats) -> dict[str, NDArray[Any]]:
        rows, columns = (side // self.cell for side in pixels.shape[1:])
        across, patches = self.setting("window_size", int, WINDOW_PIXELS) // self.cell, self.merge**2
        # Windows at the right and the bottom are filled up with -1, so that all have one size.
        grid = np.arange(rows * columns * patches).reshape(rows, columns, patches)
        grid = np.pad(grid, ((0, -rows % across), (0, -columns % across), (0, 0)), constant_values=-1)
        windows = grid.reshape(len(grid) // across, across, -1, across * patches).swapaxes(1, 2)
        members = windows.reshape(-1, across * across * patches)
        return super().feeds(pixels) | {
            "window_members": np.maximum(members, 0),
            "window_mask": (members >= 0).astype(np.int32),
            "window_places": np.argsort(members, axis=None)[np.count_nonzero(members < 0) :],
        }

    def build(self, layers: Layers) -> Value:
        heads = self.setting("attention.head_count")
        x, rotary = self.sequence(layers, self.patches(layers))
        windows = Windows(
            members=layers.input("window_members", np.int64, ["windows", "members"]),
            mask=layers.input("window_mask", np.int32, ["windows", "members"]),
            places=layers.input("window_places", np.int64, ["patches"]),
        )
        for number, block in enumerate(read_blocks(self.file, EPSILON, rms=True), 1):
            within = windows if number % self.setting("n_wa_pattern") else None
            x = layers.add_gated_feed_forward(layers.add_attention(x, block, heads, rotary, within), block)
        return self.project(
            layers, layers.norm(x, Norm.read(self.file, "v.post_ln", EPSILON, rms=True)), "mm.0", "mm.2"
        )
