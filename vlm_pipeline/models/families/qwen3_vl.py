"""Qwen3-VL: learnt positions stretched to the view, and deepstack features from inner blocks."""

import math
import re
from typing import ClassVar

from vlm_pipeline.encoders.vision_tower.layers import Layers
from vlm_pipeline.encoders.vision_tower.weights import Norm, read_blocks
from vlm_pipeline.gguf_format.reader import GgufFile
from vlm_pipeline.models.convert.checkpoint import Checkpoint
from vlm_pipeline.models.convert.tensors import Contents
from vlm_pipeline.models.families.qwen_vl import BLOCK, EPSILON, VISUAL, QwenVl
from vlm_pipeline.runtime.graph import Value

NAMES = {
    VISUAL + "pos_embed": "v.position_embd",
    BLOCK + r"mlp\.linear_fc1": r"v.blk.\1.ffn_up",
    BLOCK + r"mlp\.linear_fc2": r"v.blk.\1.ffn_down",
    VISUAL + r"merger\.norm": "v.post_ln",
    VISUAL + r"merger\.linear_fc1": "mm.0",
    VISUAL + r"merger\.linear_fc2": "mm.2",
}


def deepstack_count(mmproj: GgufFile) -> int:
    return sum(bool(re.fullmatch(r"v\.deepstack\.\d+\.norm\.weight", name)) for name in mmproj.tensors)


class Qwen3Vl(QwenVl):
    name = "Qwen3-VL"
    model_types: ClassVar[tuple[str, ...]] = ("qwen3_vl",)
    projector = "qwen3vl_merger"
    architectures: ClassVar[tuple[str, ...]] = ("qwen3vl",)
    fewest_tokens = 64

    @classmethod
    def recognises(cls, mmproj: GgufFile) -> bool:
        return super().recognises(mmproj) and deepstack_count(mmproj) > 0

    @classmethod
    def convert(cls, checkpoint: Checkpoint) -> Contents:
        vision = cls.vision_config(checkpoint)
        tapped = vision.get("deepstack_visual_indexes", [])
        deepstack = {
            VISUAL + rf"deepstack_merger_list\.{place}\.(?:linear_)?(norm|fc\d)": rf"v.deepstack.{block}.\1"
            for place, block in enumerate(tapped)
        }
        settings = cls.settings(checkpoint) | {
            "image_size": math.isqrt(vision["num_position_embeddings"]) * vision["patch_size"],
            "is_deepstack_layers": [block in tapped for block in range(vision["depth"])],
        }
        entries = cls.entries(checkpoint, NAMES | deepstack)
        return Contents(cls.metadata(checkpoint, settings) | {"clip.use_gelu": True}, list(entries.values()))

    @property
    def row_width(self) -> int:
        return super().row_width * (1 + deepstack_count(self.file))

    def build(self, layers: Layers) -> Value:
        op, heads = layers.graph.op, self.setting("attention.head_count")
        x, rotary = self.sequence(layers, self._positioned(layers, self.patches(layers)))
        deepstack = []
        for index, block in enumerate(read_blocks(self.file, EPSILON)):
            x = layers.add_feed_forward(layers.add_attention(x, block, heads, rotary), block, tanh=True)
            if f"{(tap := f'v.deepstack.{index}')}.norm.weight" in self.file.tensors:
                norm = Norm.read(self.file, f"{tap}.norm", EPSILON)
                tokens = layers.norm(op("Reshape", x, [-1, len(norm.weight)]), norm)
                deepstack.append(self.project(layers, tokens, f"{tap}.fc1", f"{tap}.fc2"))
        x = layers.norm(x, Norm.read(self.file, "v.post_ln", EPSILON))
        return op("Concat", self.project(layers, x, "mm.0", "mm.2"), *deepstack, axis=1)

    def _positioned(self, layers: Layers, patches: Value) -> Value:
        op, table = layers.graph.op, self.file.tensor("v.position_embd.weight", None, None).floats()
        square = table.T.reshape(1, -1, math.isqrt(len(table)), math.isqrt(len(table)))
        stretched = op(
            "Resize",
            *(square, None, None, op("Shape", patches)),
            mode="linear",
            coordinate_transformation_mode="align_corners",
        )
        return op("Add", patches, stretched)
