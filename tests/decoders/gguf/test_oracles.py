"""Files from llama.cpp's converter and quantiser give the logits of llama.cpp and of transformers."""

import json

import numpy as np
import pytest

from tests import oracles
from tests.tiny_gguf import relative_error, stepwise_logits
from vlm_pipeline.decoders.gguf.graph.matmul import FLOAT_TYPES
from vlm_pipeline.gguf_format.blocks import FORMATS
from vlm_pipeline.gguf_format.reader import GgufFile
from vlm_pipeline.kernels.library import own_kernels

pytestmark = [pytest.mark.full, pytest.mark.usefixtures("each_kernels")]

TOKENS = np.random.default_rng(0).integers(0, 256, 60).tolist()
PREFILL = 45
FLOAT32_ERROR, OWN_KERNELS_ERROR = 1e-4, 3e-3
EXACT_TYPES = ["F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K_S", "Q5_K_S", "Q6_K"]

SIZES = {
    "vocab_size": 320,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}
HYBRID = {
    "head_dim": 64,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 0.25, "mrope_section": [3, 3, 2]},
}


def scaled(kind, **more):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 1e4, "factor": 4.0, **more}}


MODELS = {
    "llama": ("Llama", {}),
    "llama-linear": ("Llama", scaled("linear")),
    "llama-yarn": ("Llama", scaled("yarn", original_max_position_embeddings=128)),
    "llama-3": (
        "Llama",
        scaled("llama3", original_max_position_embeddings=128, low_freq_factor=1.0, high_freq_factor=4.0),
    ),
    "qwen2": ("Qwen2", {}),
    "qwen3-tied": ("Qwen3", {"head_dim": 128, "tie_word_embeddings": True}),
    "qwen3-untied": ("Qwen3", {"head_dim": 32, "tie_word_embeddings": False}),
    "qwen35": ("Qwen3_5", HYBRID),
    "qwen35-equal-heads": ("Qwen3_5", HYBRID | {"linear_num_key_heads": 4}),
}
ADAPTED = {"self_attn.q_proj": (256, 256), "self_attn.v_proj": (128, 256), "mlp.down_proj": (256, 512)}


def save_adapter(folder, rank=4):
    from safetensors.numpy import save_file

    random, weights = np.random.default_rng(1), {}
    for name, (outputs, inputs) in ADAPTED.items():
        for factor, shape in {"A": (rank, inputs), "B": (outputs, rank)}.items():
            key = f"base_model.model.model.layers.0.{name}.lora_{factor}.weight"
            weights[key] = random.standard_normal(shape, np.float32) / 10
    folder.mkdir()
    save_file(weights, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"r": rank, "lora_alpha": 3 * rank}))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A folder with NAME.gguf and transformers' logits in NAME.npy."""
    import transformers

    root, commands = tmp_path_factory.mktemp("oracles"), []
    for name, (family, settings) in MODELS.items():
        model_class = getattr(transformers, f"{family}ForCausalLM")
        model = oracles.save_random_model(root / name, model_class, model_class.config_class(**SIZES | settings))
        np.save(root / f"{name}.npy", oracles.transformers_logits(model, TOKENS))
        flags = ["--no-mtp"] if family == "Qwen3_5" else []
        commands.append(oracles.hf_to_gguf(root / name, root / f"{name}.gguf", "f32", *flags))
    save_adapter(root / "adapter")
    oracles.convert(
        *commands,
        oracles.hf_to_gguf(root / "qwen2", root / "split.gguf", "f32", "--split-max-tensors", "10"),
        oracles.hf_to_gguf(root / "qwen2", root / "fused.gguf", "f32", "--fuse-qkv"),
        ["convert_lora_to_gguf.py", root / "adapter", "--base", root / "llama", "--outfile", root / "lora.gguf"],
    )
    return root


@pytest.mark.parametrize("name", MODELS)
def test_float32_matches_both(files, load, name):
    logits = stepwise_logits(load(files / f"{name}.gguf"), TOKENS, PREFILL)
    assert relative_error(logits, np.load(files / f"{name}.npy")) < FLOAT32_ERROR
    assert relative_error(logits, oracles.llama_cpp_logits(files / f"{name}.gguf", TOKENS)) < FLOAT32_ERROR


@pytest.mark.parametrize("name", ["llama-linear", "llama-yarn", "llama-3"])
def test_ignoring_rope_scaling_would_be_noticed(files, name):
    assert relative_error(np.load(files / f"{name}.npy"), np.load(files / "llama.npy")) > 1000 * FLOAT32_ERROR


@pytest.mark.parametrize("name", ["split-00001-of-00003", "split-00002-of-00003", "fused"])
def test_other_layouts_of_one_model(files, load, name):
    logits = stepwise_logits(load(files / f"{name}.gguf"), TOKENS, PREFILL)
    assert relative_error(logits, oracles.llama_cpp_logits(files / "qwen2.gguf", TOKENS)) < FLOAT32_ERROR


def rounded_again(path):
    return any(tensor.type not in (*FORMATS, *FLOAT_TYPES) for tensor in GgufFile(path).tensors.values())


def check_rounded_file(engine, path):
    """Both sides round activations, each in its own way. So the judge is llama.cpp on the same weights widened
    to float32: the engine may stray from that little more than llama.cpp itself does."""
    exact = oracles.llama_cpp_logits(oracles.quantise(path, path.with_name("widened.gguf"), "F32"), TOKENS)
    ours, theirs = stepwise_logits(engine, TOKENS, PREFILL), oracles.llama_cpp_logits(path, TOKENS)
    their_error = np.linalg.norm(theirs - exact)
    assert np.linalg.norm(ours - exact) < 1.2 * their_error + FLOAT32_ERROR * np.linalg.norm(exact)
    if own_kernels().library and not rounded_again(path):
        assert relative_error(ours, exact) < OWN_KERNELS_ERROR
    assert np.linalg.norm(ours - theirs) < 0.08 * np.linalg.norm(theirs)


@pytest.mark.parametrize("kind", [*EXACT_TYPES, "Q3_K_S", "IQ4_XS"])
def test_each_type_matches_llama_cpp(files, load, tmp_path, kind):
    path = oracles.quantise(files / "llama.gguf", tmp_path / "model.gguf", kind)
    types = {tensor.type.name for tensor in GgufFile(path).tensors.values() if len(tensor.shape) == 2}
    assert types == {kind.removesuffix("_S")}
    check_rounded_file(load(path), path)


@pytest.mark.parametrize("name", ["qwen2", "qwen3-tied", "qwen35"])
def test_mixed_types_match_llama_cpp(files, load, tmp_path, name):
    path = oracles.quantise(files / f"{name}.gguf", tmp_path / "model.gguf", "Q4_K_M", pure=False)
    check_rounded_file(load(path), path)


@pytest.mark.parametrize("scale", [1.0, -0.5])
def test_lora_matches_llama_cpp(files, load, scale):
    adapter = {"lora": files / "lora.gguf", "lora_scale": scale}
    logits = stepwise_logits(load(files / "llama.gguf", **adapter), TOKENS, PREFILL)
    assert relative_error(logits, oracles.llama_cpp_logits(files / "llama.gguf", TOKENS, **adapter)) < FLOAT32_ERROR
    assert relative_error(logits, np.load(files / "llama.npy")) > 0.1
