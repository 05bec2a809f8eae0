"""Tiny decoders with random weights, written with the gguf package. They need no torch and no download."""

from pathlib import Path

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUFValueType, GGUFWriter, quants
from gguf import GGMLQuantizationType as Type

from tests.decoders.gguf.vocabularies import byte_level
from vlm_pipeline.decoders.gguf.engine import GgufEngine
from vlm_pipeline.gguf_format.reader import GgufFile, Tensor
from vlm_pipeline.options.model import ModelOptions

VOCABULARY = len(byte_level()["tokenizer.ggml.tokens"])
HEADS, KV_HEADS, HEAD_SIZE = 4, 2, 64
DELTA_KEY_HEADS, DELTA_HEADS, DELTA_SIZE, TAPS = 2, 4, 16, 4
# Where each block keeps its 16-bit floats, which random bytes would make NaN.
HALVES = {Type.Q8_0: [0], Type.Q4_0: [0], Type.Q5_0: [0], Type.Q6_K: [208], Type.Q3_K: [108]}


def tiny_gguf(path, architecture="llama", kind=Type.F32, *, width=64, layers=2, metadata=None, tensors=None):
    """A model with a byte-level vocabulary and a ChatML template, whose greedy answers never end by themselves.

    `metadata` and `tensors` override entries; None removes one. Even layers of qwen35 are recurrent.
    """
    random = np.random.default_rng(0)
    shapes = {"token_embd.weight": (VOCABULARY, width), "output.weight": (VOCABULARY, width)}
    shapes["output_norm.weight"] = (width,)
    for layer in range(layers):
        shapes |= {f"blk.{layer}.{name}": shape for name, shape in _layer(architecture, layer, width).items()}
    weights = {name: _random(random, name, shape) for name, shape in shapes.items()}
    vocabulary = byte_level()
    weights["output.weight"][vocabulary["tokenizer.ggml.token_type"] != 1] = 0
    sizes = {f"{architecture}.{key}": value for key, value in _sizes(architecture, width, layers).items()}
    return write_gguf(path, architecture, sizes | vocabulary | (metadata or {}), weights | (tensors or {}), kind)


def write_gguf(path, architecture, metadata, tensors, kind=Type.F32):
    """Matrices whose rows are whole blocks are stored as `kind`."""
    writer = GGUFWriter(path, architecture)
    for key, value in metadata.items():
        if value is not None:
            value = value.tolist() if isinstance(value, np.ndarray) else value
            of_type = GGUFValueType.UINT32 if type(value) is int else GGUFValueType.get_type(value)
            writer.add_key_value(key, value, of_type)
    for name, values in tensors.items():
        if values is not None:
            stored = kind if values.ndim == 2 and values.shape[1] % 32 == 0 else Type.F32
            writer.add_tensor(name, quants.quantize(values.astype(np.float32), stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def random_tensor(kind, rows, columns):
    """A quantised tensor's description and bytes."""
    random, (block, size) = np.random.default_rng(0), GGML_QUANT_SIZES[kind]
    blocks = random.integers(0, 256, (rows * columns // block, size), np.uint8)
    for at in HALVES.get(kind, [0, 2]):
        # Few significant bits, so that float32 is exact in whatever order the two sides multiply and add.
        blocks[:, at : at + 2] = (random.integers(-31, 32, (len(blocks), 1)) / 64).astype(np.float16).view(np.uint8)
    return Tensor("w", kind, (rows, columns), Path("w.gguf"), 0), blocks.reshape(rows, -1)


def open_engine(path, **options):
    """It compiles into VLM_HOME."""
    return GgufEngine(GgufFile(path), ModelOptions.of({"threads": 1, "device": "cpu"} | options))


def stepwise_logits(engine, tokens, prefill):
    """The (tokens, vocabulary) logits of an idle engine: the first `prefill` in one step, the rest one by one."""
    runner, edges = engine.runner, [0, *range(prefill, len(tokens) + 1)]
    rows, positions = runner.embed(np.array(tokens))[None], np.repeat(np.arange(len(tokens)), 3).reshape(1, -1, 3)
    steps = map(slice, edges, edges[1:])
    logits = [runner.step(0, rows[:, step], positions[:, step], every=True)[1][0] for step in steps]
    runner.kv.release(0)
    return np.concatenate(logits)


def alone_and_batched(engine):
    """Kernels differ for one row, a few and many."""
    runner, alone = engine.runner, stepwise_logits(engine, range(43), 40)
    batched = runner.step(0, runner.embed(np.arange(5))[:, None], np.zeros((5, 1, 3), np.int64))[1]
    for slot in range(5):
        runner.kv.release(slot)
    return np.concatenate([alone, batched[:, 0]])


def relative_error(actual, expected):
    """The worst row's error over its own size. Unrelated logits give about 1.4."""
    return float(np.max(np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)))


def _random(random, name, shape):
    if name.endswith("ssm_a"):
        return -random.uniform(0.02, 0.5, shape)
    if "norm" in name:
        return random.uniform(0.5, 1.5, shape)
    return random.standard_normal(shape, np.float32) / (1 if "token_embd" in name else np.sqrt(shape[-1]))


def _sizes(architecture, width, layers):
    sizes = {
        "block_count": layers,
        "context_length": 4096,
        "embedding_length": width,
        "feed_forward_length": 2 * width,
        "attention.head_count": HEADS,
        "attention.head_count_kv": KV_HEADS,
        "attention.key_length": HEAD_SIZE,
        "attention.value_length": HEAD_SIZE,
        "attention.layer_norm_rms_epsilon": 1e-6,
    }
    if architecture.endswith("vl"):
        sizes["rope.dimension_sections"] = [12, 10, 10, 0]
    if architecture == "qwen35":
        sizes |= {"rope.dimension_count": 16, "rope.dimension_sections": [3, 3, 2, 0], "ssm.conv_kernel": TAPS}
        sizes |= {"ssm.group_count": DELTA_KEY_HEADS, "ssm.time_step_rank": DELTA_HEADS}
        sizes |= {"ssm.state_size": DELTA_SIZE, "ssm.inner_size": DELTA_HEADS * DELTA_SIZE}
    return sizes


def _layer(architecture, layer, width):
    hybrid = architecture == "qwen35"
    weights = {"attn_norm": (width,), "post_attention_norm" if hybrid else "ffn_norm": (width,)}
    weights |= {"ffn_gate": (2 * width, width), "ffn_up": (2 * width, width), "ffn_down": (width, 2 * width)}
    queries, keys, others = HEADS * HEAD_SIZE, KV_HEADS * HEAD_SIZE, {}
    if hybrid and layer % 2 == 0:
        inner, channels = DELTA_HEADS * DELTA_SIZE, (2 * DELTA_KEY_HEADS + DELTA_HEADS) * DELTA_SIZE
        weights |= {"attn_qkv": (channels, width), "attn_gate": (inner, width), "ssm_out": (width, inner)}
        weights |= {"ssm_alpha": (DELTA_HEADS, width), "ssm_beta": (DELTA_HEADS, width)}
        weights |= {"ssm_conv1d": (channels, TAPS), "ssm_norm": (DELTA_SIZE,)}
        others = {"ssm_a": (DELTA_HEADS,), "ssm_dt.bias": (DELTA_HEADS,)}
    else:
        weights |= {"attn_q": (queries * (1 + hybrid), width), "attn_k": (keys, width), "attn_v": (keys, width)}
        weights["attn_output"] = (width, queries)
        if architecture.startswith("qwen3"):
            weights |= {"attn_q_norm": (HEAD_SIZE,), "attn_k_norm": (HEAD_SIZE,)}
        if architecture.startswith("qwen2"):
            others = {"attn_q.bias": (queries,), "attn_k.bias": (keys,), "attn_v.bias": (keys,)}
    return {f"{name}.weight": shape for name, shape in weights.items()} | others
