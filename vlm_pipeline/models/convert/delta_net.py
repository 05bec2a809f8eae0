"""What sets Qwen3.5's decoder apart in GGUF: its recurrent layers, and norms stored with their 1 added."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from vlm_pipeline.gguf_format import Floats
from vlm_pipeline.models.convert.tensors import Entry

LAYER = r"layers\.(\d+)\.linear_attn\."
NAMES = {
    LAYER + "in_proj_qkv": r"blk.\1.attn_qkv",
    LAYER + "in_proj_z": r"blk.\1.attn_gate",
    LAYER + "in_proj_a": r"blk.\1.ssm_alpha",
    LAYER + "in_proj_b": r"blk.\1.ssm_beta",
    LAYER + "A_log": r"blk.\1.ssm_a",
    LAYER + "dt_bias": r"blk.\1.ssm_dt.bias",
    LAYER + "(conv1d|norm)": r"blk.\1.ssm_\2",
    LAYER + "out_proj": r"blk.\1.ssm_out",
    r"layers\.(\d+)\.post_attention_layernorm": r"blk.\1.post_attention_norm",
}
ONE_PER_HEAD = ("ssm_alpha", "ssm_beta", "ssm_a", "ssm_dt")
ONE_PER_VALUE = ("attn_qkv", "attn_gate", "ssm_conv1d", "ssm_out")


def metadata(config: dict[str, Any]) -> dict[str, Any]:
    interval = config.get("full_attention_interval", 4)
    recurrent = [kind == "linear_attention" for kind in config.get("layer_types") or []]
    return {
        "ssm.conv_kernel": config["linear_conv_kernel_dim"],
        "ssm.state_size": config["linear_key_head_dim"],
        "ssm.group_count": config["linear_num_key_heads"],
        "ssm.time_step_rank": config["linear_num_value_heads"],
        "ssm.inner_size": config["linear_value_head_dim"] * config["linear_num_value_heads"],
        "full_attention_interval": interval,
        **({"attention.recurrent_layers": recurrent} if recurrent else {}),
    }


def adapt(entry: Entry, shape: tuple[int, ...], config: dict[str, Any]) -> Entry:
    kind = entry.name.removesuffix(".weight").removesuffix(".bias").rpartition(".")[2]
    if kind.endswith("norm") and kind != "ssm_norm":
        return replace(entry, change=lambda weights: weights + 1)
    if kind not in ONE_PER_HEAD + ONE_PER_VALUE:
        return entry
    # transformers keeps the value heads of one key head together; GGUF deals them out in turn.
    heads, size = config["linear_num_value_heads"], 1 if kind in ONE_PER_HEAD else config["linear_value_head_dim"]
    order = np.arange(heads * size).reshape(config["linear_num_key_heads"], -1, size).swapaxes(0, 1).ravel()
    change = partial(_reordered, order=order, axis=int(kind == "ssm_out"))
    if kind == "ssm_a":
        return replace(entry, change=lambda logarithms: -np.exp(change(logarithms)))
    if kind == "ssm_conv1d":
        return replace(entry, change=change, shape=(shape[0], shape[-1]))
    # An error in a gate builds up along the sequence, and the gates are tiny.
    return replace(entry, change=change, type=Type.F32 if kind in ONE_PER_HEAD else entry.type)


def _reordered(weights: Floats, order: NDArray[np.int64], axis: int) -> Floats:
    """Values come last, after any queries and keys."""
    first = weights.shape[axis] - len(order)
    return weights.take(np.concatenate([np.arange(first), first + order]), axis)
