"""SigLIP2 at a fixed resolution: one vector for a whole image, in the same space as its text tower's."""

import base64
import math
from dataclasses import replace

import numpy as np
from gguf import GGMLQuantizationType as Type
from PIL import Image

from vlm_pipeline.encoders.base import Views
from vlm_pipeline.encoders.geometry import fit
from vlm_pipeline.encoders.vision_tower.layers import Layers
from vlm_pipeline.encoders.vision_tower.weights import Linear, Norm
from vlm_pipeline.errors import InputError, ModelError
from vlm_pipeline.images import Rgb
from vlm_pipeline.models.convert.checkpoint import Checkpoint
from vlm_pipeline.models.convert.tensors import Contents, Entry, renamed_entries
from vlm_pipeline.models.families.base import Family
from vlm_pipeline.models.families.smolvlm import encode_patches, tower_names, tower_settings
from vlm_pipeline.models.text_tower import ARCHITECTURE
from vlm_pipeline.options.image import ImageOptions
from vlm_pipeline.runtime.graph import Value

HEAD = r"vision_model\.head\."
VISION_NAMES = tower_names("vision_model") | {
    HEAD + "probe": "pool.query",
    HEAD + r"attention\.in_proj_(weight|bias)": r"pool.qkv.\1",
    HEAD + r"attention\.out_proj": "pool.out",
    HEAD + "layernorm": "pool.ln",
    HEAD + r"mlp\.(fc\d)": r"pool.\1",
}
# The same transformer, so under the same names.
TEXT_NAMES = tower_names("text_model") | {
    r"text_model\.embeddings\.token_embedding": "token_embd",
    r"text_model\.final_layer_norm": "v.post_ln",
    r"text_model\.head": "head",
}


class Siglip(Family):
    name = "SigLIP2"
    model_types = ("siglip",)
    projector = "siglip_pool"
    architectures = (ARCHITECTURE,)
    view_tokens = 1

    @classmethod
    def convert(cls, checkpoint: Checkpoint) -> Contents:
        entries = _entries(checkpoint, "vision_model.", VISION_NAMES, Type.F16)
        settings = tower_settings(checkpoint, entries, {"num_attention_heads": 12} | checkpoint.config["vision_config"])
        return Contents(
            cls.metadata(checkpoint, settings | {"projection_dim": settings["embedding_length"]}),
            list(entries.values()),
        )

    @classmethod
    def convert_text(cls, checkpoint: Checkpoint) -> Contents:
        if not (vocabulary := checkpoint.folder / "tokenizer.model").exists():
            raise ModelError(f"{checkpoint.folder} has no tokenizer.model. Use a SigLIP2 checkpoint, not a SigLIP one.")
        entries, config = _entries(checkpoint, "text_model.", TEXT_NAMES, Type.F16), checkpoint.config["text_config"]
        entries["token_embd.weight"] = replace(entries["token_embd.weight"], type=Type.Q8_0)
        metadata = {
            "general.architecture": ARCHITECTURE,
            "clip.vision.block_count": sum(name.endswith("ln1.weight") for name in entries),
            "clip.vision.attention.head_count": config.get("num_attention_heads", 12),
            "clip.vision.attention.layer_norm_epsilon": config.get("layer_norm_eps", 1e-6),
            "tokenizer.model": base64.b64encode(vocabulary.read_bytes()).decode(),
        }
        return Contents(metadata, list(entries.values()))

    def view(self, rgb: Rgb, options: ImageOptions) -> Views:
        if options.detail == "high":
            raise InputError("A search model sees one view, so [[detail=high]] cannot tile. Leave it out.")
        side = self.setting("image_size")
        return Views(
            pixels=(fit(rgb, side, side, options, "stretch", Image.Resampling.BILINEAR),), layout=(1,), placeholder=""
        )

    def build(self, layers: Layers) -> Value:
        """One learnt query attends to the patches. It is folded into the keys' weights, which leaves small products."""
        file, op, heads = self.file, layers.graph.op, self.setting("attention.head_count")
        x, qkv = encode_patches(self, layers), Linear.read(file, "pool.qkv")
        (to_query, to_key, to_value), (query_bias, _, value_bias) = np.split(qkv.weight, 3), np.split(qkv.bias, 3)
        query = (to_query @ file.tensor("pool.query").floats().ravel() + query_bias).reshape(heads, -1)
        by_head = (heads, query.shape[1], -1)
        scorer = np.einsum("hd,hdw->wh", query / math.sqrt(query.shape[1]), to_key.reshape(by_head))
        weights = op("Transpose", op("Softmax", op("MatMul", x, scorer), axis=0))
        values = op("MatMul", to_value.reshape(by_head), op("Unsqueeze", op("MatMul", weights, x), [2]))
        pooled = layers.exact(op("Add", op("Reshape", values, [1, -1]), value_bias), Linear.read(file, "pool.out"))
        normed = layers.norm(pooled, Norm.read(file, "pool.ln", self.setting("attention.layer_norm_epsilon", float)))
        inner = layers.gelu(layers.exact(normed, Linear.read(file, "pool.fc1")), tanh=True)
        return op("Add", pooled, layers.exact(inner, Linear.read(file, "pool.fc2")))


def _entries(checkpoint: Checkpoint, prefix: str, names: dict[str, str], kind: Type) -> dict[str, Entry]:
    entries = renamed_entries(checkpoint, (name for name in checkpoint.shapes if name.startswith(prefix)), names)
    is_linear = {name for name, each in entries.items() if ".blk." in name and len(checkpoint.shapes[each.source]) == 2}
    return {name: replace(each, type=kind) if name in is_linear else each for name, each in entries.items()}
