"""SmolVLM and SmolVLM2: a SigLIP encoder on square tiles, with an overview of the whole image last."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vlm_pipeline.encoders.base import Views
from vlm_pipeline.encoders.detail import needed_edge
from vlm_pipeline.encoders.geometry import fit, resize
from vlm_pipeline.encoders.vision_tower.layers import Layers
from vlm_pipeline.encoders.vision_tower.merging import FIRST_BLOCK, Merger, merging_feeds
from vlm_pipeline.encoders.vision_tower.weights import Linear, Norm, read_blocks
from vlm_pipeline.errors import InputError
from vlm_pipeline.images import Rgb
from vlm_pipeline.models.convert.checkpoint import Checkpoint
from vlm_pipeline.models.convert.tensors import Contents, Entry, renamed_entries
from vlm_pipeline.models.families.base import Family
from vlm_pipeline.options.image import ImageOptions
from vlm_pipeline.runtime.graph import Value

AROUND = "<fake_token_around_image>"


def tower_names(model: str) -> dict[str, str]:
    """Of a SigLIP transformer's tensors, whose names start with the pattern `model`."""
    block = model + r"\.encoder\.layers\.(\d+)\."
    return {
        model + r"\.embeddings\.(patch|position)_embedding": r"v.\1_embd",
        block + r"layer_norm(\d)": r"v.blk.\1.ln\2",
        block + r"self_attn\.([qkv]|out)_proj": r"v.blk.\1.attn_\2",
        block + r"mlp\.fc1": r"v.blk.\1.ffn_up",
        block + r"mlp\.fc2": r"v.blk.\1.ffn_down",
        model + r"\.post_layernorm": "v.post_ln",
    }


def tower_settings(checkpoint: Checkpoint, entries: dict[str, Entry], config: dict[str, Any]) -> dict[str, Any]:
    shapes = {name: checkpoint.shapes[entry.source] for name, entry in entries.items()}
    width, _, patch, _ = shapes["v.patch_embd.weight"]
    return {
        # SmolVLM2-2.2B's 384 pixels are no whole number of patches.
        "image_size": config.get("image_size") or math.isqrt(shapes["v.position_embd.weight"][0]) * patch,
        "patch_size": patch,
        "embedding_length": width,
        "feed_forward_length": shapes["v.blk.0.ffn_up.weight"][0],
        "block_count": sum(name.endswith("ln1.weight") for name in shapes),
        "attention.head_count": config.get("num_attention_heads", 16),
        "attention.layer_norm_epsilon": config.get("layer_norm_eps", 1e-6),
    }


def encode_patches(tower: Family, layers: Layers) -> Value:
    file, op, side = tower.file, layers.graph.op, tower.setting("image_size")
    patch, width = tower.setting("patch_size"), tower.setting("embedding_length")
    epsilon, heads = tower.setting("attention.layer_norm_epsilon", float), tower.setting("attention.head_count")
    pixels = layers.graph.input("pixel", np.float32, [1, 3, side, side])
    kernel, bias = (file.tensor(f"v.patch_embd.{part}").floats() for part in ("weight", "bias"))
    patches = op("Conv", pixels, kernel, bias, kernel_shape=[patch, patch], strides=[patch, patch])
    x = op("Transpose", op("Reshape", patches, [width, -1]), perm=[1, 0])
    x = op("Add", x, file.tensor("v.position_embd.weight").floats())
    merger = Merger(layers) if tower.merges_blank else None
    for index, block in enumerate(read_blocks(file, epsilon)):
        x = layers.block(merger.merge(x) if merger and index == FIRST_BLOCK else x, block, heads, tanh=True)
    return layers.norm(merger.unmerge(x) if merger else x, Norm.read(file, "v.post_ln", epsilon))


NAMES = tower_names(r"model\.vision_model") | {r"model\.connector\.modality_projection\.proj": "mm.model.fc"}


class SmolVlm(Family):
    name = "SmolVLM"
    model_types = ("idefics3", "smolvlm")
    projector = "idefics3"
    architectures = ("llama",)
    prefers_questions = True
    can_merge = True
    page_prompt = "Transcribe all the text in this image."

    @classmethod
    def convert(cls, checkpoint: Checkpoint) -> Contents:
        processor, vision = checkpoint.image_processor(), checkpoint.config["vision_config"]
        sources = (name for name in checkpoint.shapes if ".vision_model." in name or ".connector." in name)
        entries = renamed_entries(checkpoint, sources, NAMES)
        settings = tower_settings(checkpoint, entries, vision) | {
            "projection_dim": checkpoint.shapes[entries["mm.model.fc.weight"].source][0],
            "preproc_image_size": processor["size"]["longest_edge"],
            "projector.scale_factor": checkpoint.config.get("scale_factor", 2),
        }
        return Contents(cls.metadata(checkpoint, settings) | {"clip.use_gelu": True}, list(entries.values()))

    @property
    def side(self) -> int:
        return int(self.setting("image_size"))

    @property
    def view_tokens(self) -> int:
        return int(self.side // self.setting("patch_size") // self.setting("projector.scale_factor")) ** 2

    def feeds(self, pixels: NDArray[np.float32]) -> dict[str, NDArray[Any]]:
        level = 1 / 255 / min(self.norm.std)
        merging = merging_feeds(pixels, self.setting("patch_size"), level) if self.merges_blank else {}
        return super().feeds(pixels) | merging

    def view(self, rgb: Rgb, options: ImageOptions) -> Views:
        side, tokens = self.side, self.view_tokens
        publisher_edge = self.setting("preproc_image_size", int, 4 * side)
        edge = {"low": side, "high": publisher_edge}.get(options.detail) or min(needed_edge(rgb), publisher_edge)
        edge = self._affordable(rgb, math.ceil(edge / side), options) * side
        rows, columns = _grid(rgb, edge, side)
        if self.exact and options.fit != "letterbox":
            # The publisher resizes twice. Once changes the wording of some answers, but not their score.
            rgb = resize(rgb, *_scaled(rgb, edge if rows * columns > 1 else publisher_edge))
        sheet = fit(rgb, columns * side, rows * side, options, "stretch")
        overview: tuple[str | int, ...] = (f"{AROUND}<global-img>", tokens, AROUND)
        if rows * columns == 1:
            return Views(pixels=(sheet,), layout=overview, placeholder="<image>")
        layout: list[str | int] = []
        for row in range(1, rows + 1):
            for column in range(1, columns + 1):
                layout += [f"{AROUND}<row_{row}_col_{column}>", tokens]
            layout.append("\n")
        tiles = [tile for band in np.vsplit(sheet, rows) for tile in np.hsplit(band, columns)]
        whole = fit(sheet if self.exact and options.fit != "letterbox" else rgb, side, side, options, "stretch")
        return Views(
            pixels=(*tiles, whole), layout=(*layout, "\n", *overview), placeholder="<image>", tiles=(rows, columns)
        )

    def _affordable(self, rgb: Rgb, across: int, options: ImageOptions) -> int:
        """The most tiles along the longer side, up to `across`, within the token limit."""
        for count in range(across, 0, -1):
            views = math.prod(_grid(rgb, count * self.side, self.side)) + (count > 1)
            if views * self.view_tokens <= (options.max_image_tokens or math.inf):
                return count
        raise InputError(
            f"An image takes at least {self.view_tokens} tokens in this model. Raise [[max_image_tokens]]."
        )

    def build(self, layers: Layers) -> Value:
        file, op, x, width = self.file, layers.graph.op, encode_patches(self, layers), self.setting("embedding_length")
        # Each square of neighbouring patches becomes one token.
        factor, across = self.setting("projector.scale_factor"), math.isqrt(self.view_tokens)
        squares = op("Transpose", op("Reshape", x, [across, factor, across, factor * width]), perm=[0, 2, 1, 3])
        return layers.projector(op("Reshape", squares, [self.view_tokens, -1]), Linear.read(file, "mm.model.fc"))


def _scaled(rgb: Rgb, edge: int) -> tuple[int, int]:
    """Width and height at a longest edge, rounded as the publisher does: the other side is even."""
    height, width = rgb.shape[:2]
    short = int(edge / (width / height)) if width >= height else int(edge * (width / height))
    short = max(short + short % 2, 1)
    return (edge, short) if width >= height else (short, edge)


def _grid(rgb: Rgb, edge: int, side: int) -> tuple[int, int]:
    """Rows and columns of tiles. The publisher derives the short side again, which can lose a pixel."""
    width, height = _scaled(rgb, edge)
    if width >= height:
        height = int(width / (width / height))
    else:
        width = int(height * (width / height))
    return max(math.ceil(height / side), 1), max(math.ceil(width / side), 1)
