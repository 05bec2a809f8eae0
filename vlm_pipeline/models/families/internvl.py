"""InternVL3: InternViT on the grid of square tiles closest to the image's shape, with an overview last."""

from typing import Any

import numpy as np
from PIL import Image

from vlm_pipeline.encoders.base import Views
from vlm_pipeline.encoders.detail import needed_edge
from vlm_pipeline.encoders.geometry import fit
from vlm_pipeline.encoders.vision_tower.layers import Layers
from vlm_pipeline.encoders.vision_tower.weights import Linear, Norm, read_blocks
from vlm_pipeline.errors import InputError, ModelError
from vlm_pipeline.images import Rgb
from vlm_pipeline.models.convert.checkpoint import Checkpoint
from vlm_pipeline.models.convert.tensors import Contents, renamed_entries, with_qkv_apart
from vlm_pipeline.models.families.base import Family
from vlm_pipeline.options.image import ImageOptions
from vlm_pipeline.runtime.graph import Value

START, END, PLACEHOLDERS = "<img>", "</img>", ("<IMG_CONTEXT>", "<image>")
MAX_TILES = 12  # the publisher's, for an mmproj that does not say
PROJECTOR_EPSILON = 1e-5
LARGE_ENCODER = "has the InternViT-6B encoder, which is not supported. Use an InternVL3 of up to 14B."

# Each pattern covers transformers' layout ("-hf" repositories) and the publisher's own.
TOWER = r"(?:model\.)?vision_(?:tower|model)\."
BLOCK = TOWER + r"encoder\.layers?\.(\d+)\."
PROJECTOR = r"(?:model\.)?(?:multi_modal_projector|mlp1)\."
NAMES = {
    TOWER + r"embeddings\.(?:cls_token|class_embedding)": "v.class_embd",
    TOWER + r"embeddings\.position_embeddings?": "v.position_embd.weight",
    TOWER + r"embeddings\.(?:patch_embeddings\.projection|patch_embedding)": "v.patch_embd",
    BLOCK + "(?:layernorm_before|norm1)": r"v.blk.\1.ln1",
    BLOCK + "(?:layernorm_after|norm2)": r"v.blk.\1.ln2",
    BLOCK + r"(?:attention|attn)\.(qkv|[qkv])(?:_proj)?": r"v.blk.\1.attn_\2",
    BLOCK + r"(?:attention\.projection_layer|attn\.proj)": r"v.blk.\1.attn_out",
    BLOCK + r"(?:lambda_|ls)(\d)": r"v.blk.\1.ls\2.weight",
    BLOCK + r"mlp\.fc1": r"v.blk.\1.ffn_up",
    BLOCK + r"mlp\.fc2": r"v.blk.\1.ffn_down",
    PROJECTOR + "(?:layer_norm|0)": "mm.model.mlp.0",
    PROJECTOR + "(?:linear_1|1)": "mm.model.mlp.1",
    PROJECTOR + "(?:linear_2|3)": "mm.model.mlp.3",
}


class InternVl(Family):
    name = "InternVL3"
    model_types = ("internvl", "internvl_chat")
    projector = "internvl"
    architectures = ("qwen2", "qwen3")

    @classmethod
    def convert(cls, checkpoint: Checkpoint) -> Contents:
        config, vision = checkpoint.config, checkpoint.config["vision_config"]
        if vision.get("norm_type") == "rms_norm" or vision.get("use_qk_norm") or vision.get("qk_normalization"):
            raise ModelError(f"{checkpoint.folder} {LARGE_ENCODER}")
        sources = (name for name in checkpoint.shapes if "language_model." not in name and "lm_head" not in name)
        entries = renamed_entries(checkpoint, sources, NAMES)
        settings: dict[str, Any] = {
            "projection_dim": checkpoint.shapes[entries["mm.model.mlp.3.weight"].source][0],
            **{key: int(np.ravel(vision[key])[0]) for key in ("image_size", "patch_size")},
            "embedding_length": vision["hidden_size"],
            "feed_forward_length": vision["intermediate_size"],
            "block_count": vision["num_hidden_layers"],
            "attention.head_count": vision["num_attention_heads"],
            "attention.layer_norm_epsilon": vision.get("layer_norm_eps", 1e-6),
            "projector.scale_factor": round(1 / config.get("downsample_ratio", 0.5)),
            "preproc_min_tiles": 1,
            "preproc_max_tiles": checkpoint.image_processor().get("max_patches")
            or config.get("max_dynamic_patch", MAX_TILES),
        }
        metadata = cls.metadata(checkpoint, settings) | {"clip.use_gelu": True}
        return Contents(metadata, with_qkv_apart(checkpoint, entries.values()))

    @property
    def across(self) -> int:
        """Tokens along the side of a tile."""
        return int(self.setting("image_size") // self.setting("patch_size") // self.setting("projector.scale_factor"))

    @property
    def view_tokens(self) -> int:
        return self.across**2

    def view(self, rgb: Rgb, options: ImageOptions) -> Views:
        side = self.setting("image_size")
        rows, columns = tile_grid(rgb.shape[0], rgb.shape[1], side, self._most_tiles(rgb, options))
        pixels = [fit(rgb, side, side, options, "stretch", Image.Resampling.BICUBIC)]
        if rows * columns > 1:
            sheet = fit(rgb, columns * side, rows * side, options, "stretch", Image.Resampling.BICUBIC)
            pixels[:0] = [tile for band in np.vsplit(sheet, rows) for tile in np.hsplit(band, columns)]
        # Templates write either placeholder and a line break, or know nothing of images.
        placeholder = next((text for text in PLACEHOLDERS if text in self.template), None)
        return Views(
            pixels=tuple(pixels),
            layout=(START, len(pixels) * self.view_tokens, END if placeholder else f"{END}\n"),
            placeholder=placeholder or PLACEHOLDERS[0],
            tiles=(rows, columns) if len(pixels) > 1 else (0, 0),
        )

    def _most_tiles(self, rgb: Rgb, options: ImageOptions) -> int:
        most = self.setting("preproc_max_tiles", int, MAX_TILES)
        if options.max_image_tokens:
            if options.max_image_tokens < self.view_tokens:
                raise InputError(f"One tile takes {self.view_tokens} tokens in this model. Raise [[max_image_tokens]].")
            most = min(most, options.max_image_tokens // self.view_tokens - 1)  # one is the overview
        if options.detail == "auto":
            short, long = sorted(rgb.shape[:2])
            most = min(most, round((needed_edge(rgb) / self.setting("image_size")) ** 2 * short / long))
        return 1 if options.detail == "low" else max(int(most), 1)

    def build(self, layers: Layers) -> Value:
        file, op = self.file, layers.graph.op
        if "v.blk.0.attn_q_norm.weight" in file.tensors:
            raise ModelError(f"{file.path} {LARGE_ENCODER}")
        side, patch, width = (self.setting(key) for key in ("image_size", "patch_size", "embedding_length"))
        kernel, bias = (file.tensor(f"v.patch_embd.{part}").floats() for part in ("weight", "bias"))
        x = op("Conv", layers.input("pixel", np.float32, [1, 3, side, side]), kernel, bias, strides=[patch, patch])
        x = op("Transpose", op("Reshape", x, [width, -1]), perm=[1, 0])
        x = op("Concat", file.tensor("v.class_embd").floats().reshape(1, width), x, axis=0)
        x = op("Add", x, file.tensor("v.position_embd.weight").floats().reshape(-1, width))
        heads = self.setting("attention.head_count")
        for block in read_blocks(file, self.setting("attention.layer_norm_epsilon", float)):
            x = layers.block(x, block, heads, tanh=False)
        # The class token is dropped, and each square of neighbouring patches becomes one token.
        factor = self.setting("projector.scale_factor")
        x = op("Reshape", op("Slice", x, [1], [1 + (side // patch) ** 2]), [self.across, factor, self.across, -1])
        x = op("Reshape", op("Transpose", x, perm=[0, 2, 1, 3]), [self.view_tokens, -1])
        x = layers.norm(x, Norm.read(file, "mm.model.mlp.0", PROJECTOR_EPSILON))
        x = layers.gelu(layers.projector(x, Linear.read(file, "mm.model.mlp.1")), tanh=False)
        return layers.projector(x, Linear.read(file, "mm.model.mlp.3"))


def tile_grid(height: int, width: int, side: int, most: int) -> tuple[int, int]:
    """Rows and columns closest to the image's shape. Of equals, the largest that the image half fills."""

    def rank(grid: tuple[int, int]) -> tuple[float, int, int]:
        rows, columns = grid
        count = rows * columns
        is_filled = 2 * height * width > count * side**2
        return abs(width / height - columns / rows), -count if is_filled else count, columns

    return min(((rows, columns) for rows in range(1, most + 1) for columns in range(1, most // rows + 1)), key=rank)
