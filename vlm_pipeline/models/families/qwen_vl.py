"""What Qwen's vision families share: one view of any size, rotary positions, and 2x2 patches to a token."""

import math
from functools import partial
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from vlm_pipeline.encoders.base import Views
from vlm_pipeline.encoders.detail import needed_edge
from vlm_pipeline.encoders.geometry import fit
from vlm_pipeline.encoders.vision_tower.layers import Layers, Rotary
from vlm_pipeline.encoders.vision_tower.weights import Linear
from vlm_pipeline.gguf_format import Floats
from vlm_pipeline.images import Rgb
from vlm_pipeline.models.convert.checkpoint import Checkpoint
from vlm_pipeline.models.convert.tensors import Entry, renamed_entries
from vlm_pipeline.models.families.base import Family
from vlm_pipeline.options.image import ImageOptions
from vlm_pipeline.runtime.graph import Value

START, END = "<|vision_start|>", "<|vision_end|>"
LOW_TOKENS = 256
MAX_TOKENS = 4096  # half of the default context; the publisher allows 16,384
EXPORT_TOKENS_ACROSS = 14  # as in Rockchip's exports
EPSILON = 1e-6  # fixed in the model's code; llama.cpp records the decoder's instead
ROPE_BASE = 10_000

VISUAL = r"(?:model\.)?visual\."
BLOCK = VISUAL + r"blocks\.(\d+)\."
SHARED_NAMES = {
    VISUAL + r"patch_embed\.proj": "v.patch_embd",
    BLOCK + r"norm(\d)": r"v.blk.\1.ln\2",
    BLOCK + r"attn\.qkv": r"v.blk.\1.attn_qkv",
    BLOCK + r"attn\.proj": r"v.blk.\1.attn_out",
}
FRAME_KERNELS = ("v.patch_embd.weight", "v.patch_embd.weight.1")


class QwenVl(Family):
    fewest_tokens: ClassVar[int]  # the publisher's, for an mmproj that does not say
    vision_defaults: ClassVar[dict[str, Any]] = {}  # which some versions of transformers leave out of config.json

    @classmethod
    def vision_config(cls, checkpoint: Checkpoint) -> dict[str, Any]:
        return {**cls.vision_defaults, **checkpoint.config["vision_config"]}

    @classmethod
    def entries(cls, checkpoint: Checkpoint, names: dict[str, str]) -> dict[str, Entry]:
        sources = (name for name in checkpoint.shapes if "visual." in name)
        entries = renamed_entries(checkpoint, sources, SHARED_NAMES | names)
        # The kernel spans two frames of video, and llama.cpp keeps one tensor for each.
        source = entries[FRAME_KERNELS[0]].source
        width, colours, _, *patch = checkpoint.shapes[source]
        for frame, name in enumerate(FRAME_KERNELS):
            change = partial(_frame, frame=frame)
            entries[name] = Entry(name, source, change=change, shape=(width, colours, *patch))
        return entries

    @classmethod
    def settings(cls, checkpoint: Checkpoint) -> dict[str, Any]:
        vision, processor = cls.vision_config(checkpoint), checkpoint.image_processor()
        size = processor.get("size") or {}
        limits = {
            f"image_{key}": processor.get(key) or size.get(key) or size.get(edge)
            for key, edge in (("min_pixels", "shortest_edge"), ("max_pixels", "longest_edge"))
        }
        return {
            "projection_dim": vision["out_hidden_size"],
            "patch_size": vision["patch_size"],
            "embedding_length": vision["hidden_size"],
            "feed_forward_length": vision["intermediate_size"],
            "block_count": vision["depth"],
            "attention.head_count": vision["num_heads"],
            "attention.layer_norm_epsilon": EPSILON,
            "spatial_merge_size": vision["spatial_merge_size"],
            **{key: int(value) for key, value in limits.items() if value},
        }

    @property
    def merge(self) -> int:
        """Patches along the side of a token."""
        return int(self.setting("spatial_merge_size", int, 2))

    @property
    def cell(self) -> int:
        """Pixels along the side of a token."""
        return self.merge * int(self.setting("patch_size"))

    @property
    def export_side(self) -> int:
        return EXPORT_TOKENS_ACROSS * self.cell

    def view(self, rgb: Rgb, options: ImageOptions) -> Views:
        height, width = rgb.shape[:2]
        cell, area = self.cell, self.cell**2
        wanted = {"low": LOW_TOKENS, "high": MAX_TOKENS}.get(options.detail) or max(
            LOW_TOKENS, math.ceil(needed_edge(rgb) ** 2 * min(height, width) / max(height, width) / area)
        )
        tokens = min(wanted, options.max_image_tokens or MAX_TOKENS, MAX_TOKENS)
        least = self.setting("image_min_pixels", int, self.fewest_tokens * area)
        most = min(self.setting("image_max_pixels", int, tokens * area), tokens * area)
        rows, columns = token_grid(height, width, cell, least, most)
        return Views(
            pixels=(fit(rgb, columns * cell, rows * cell, options, "stretch", Image.Resampling.BICUBIC),),
            layout=(START, rows * columns, END),
            placeholder=f"{START}<|image_pad|>{END}",
            token_grid=(rows, columns),
        )

    def feeds(self, pixels: Floats) -> dict[str, NDArray[Any]]:
        rows, columns = (side // self.cell for side in pixels.shape[1:])
        # The patches of one token are made neighbours, so that merging them is a reshape.
        grid = np.arange(rows * columns * self.merge**2).reshape(rows, self.merge, columns, self.merge)
        order = grid.swapaxes(1, 2).ravel()
        # Half of a head's pairs turn with the patch's row, and half with its column.
        pairs = self._rotated_pairs // 2
        frequencies = (ROPE_BASE ** (-np.arange(pairs) / pairs)).astype(np.float32)
        places = np.divmod(order, columns * self.merge)
        angles = np.hstack([np.outer(place.astype(np.float32), frequencies) for place in places])
        return {"pixel": pixels[None], "order": order, "cos": np.cos(angles), "sin": np.sin(angles)}

    @property
    def _rotated_pairs(self) -> int:
        return int(self.setting("embedding_length") // self.setting("attention.head_count") // 2)

    def patches(self, layers: Layers) -> Value:
        """(1, features, rows, columns). A picture is a video of two equal frames, so their kernels add up."""
        first, second = (self.file.tensor(name).floats() for name in FRAME_KERNELS)
        bias = tensor.floats() if (tensor := self.file.tensors.get("v.patch_embd.bias")) else None
        pixels = layers.input("pixel", np.float32, [1, 3, "height", "width"])
        size = first.shape[2:]
        return layers.graph.op("Conv", pixels, first + second, bias, kernel_shape=size, strides=size)

    def sequence(self, layers: Layers, patches: Value) -> tuple[Value, Rotary]:
        op = layers.graph.op
        x = op("Transpose", op("Reshape", patches, [self.setting("embedding_length"), -1]), perm=[1, 0])
        x = op("Gather", x, layers.input("order", np.int64, ["patches"]))
        cos, sin = (layers.input(name, np.float32, ["patches", self._rotated_pairs]) for name in ("cos", "sin"))
        return x, Rotary(cos, sin)

    def project(self, layers: Layers, x: Value, first: str, second: str) -> Value:
        """Patches, already normalised, to one row for each token."""
        up, down = Linear.read(self.file, first), Linear.read(self.file, second)
        inner = layers.projector(layers.graph.op("Reshape", x, [-1, up.weight.shape[1]]), up)
        return layers.projector(layers.gelu(inner, tanh=False), down)


def _frame(kernel: Floats, frame: int) -> Floats:
    return kernel[:, :, frame]


def token_grid(height: int, width: int, cell: int, least: int, most: int) -> tuple[int, int]:
    """Rows and columns of tokens within a range of pixels, rounded as the publisher does. `most` always holds."""
    rows, columns = round(height / cell), round(width / cell)
    if rows * columns * cell**2 < min(least, most):
        growth = math.sqrt(least / (height * width))
        rows, columns = math.ceil(height * growth / cell), math.ceil(width * growth / cell)
    if rows * columns * cell**2 > most:
        shrinkage = math.sqrt(height * width / most)
        rows, columns = math.floor(height / shrinkage / cell), math.floor(width / shrinkage / cell)
    longest = max(most // cell**2, 1)  # only binds for a strip thinner than one token
    return min(max(rows, 1), longest), min(max(columns, 1), longest)
