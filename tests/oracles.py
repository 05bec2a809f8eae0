"""transformers and llama.cpp as references: random checkpoints, llama.cpp's converter and quantiser, and logits.

torch, transformers and llama_cpp are imported on use, so that importing this module needs none of them.
"""

import ctypes
import json
import runpy
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parent.parent


def save_random_model(folder, model_class, config, seed=0):
    """A float32 checkpoint with a byte-level tokenizer. Returns the model.

    transformers starts norms at one and biases at zero, which would hide their being mixed up or left out.
    """
    import torch

    torch.manual_seed(seed)
    model = model_class(config).eval()
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if name.endswith("A_log"):
                weight.uniform_(-4, -1)  # a state that lasts for many tokens
            elif weight.ndim == 1:
                weight.add_(torch.randn_like(weight) * 0.2)
            else:
                weight.normal_(std=weight[0].numel() ** -0.5)
    model.save_pretrained(folder)
    save_byte_tokenizer(folder)
    return model


def save_byte_tokenizer(folder):
    """258 tokens: the bytes, one merge and an end token."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "no"]
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, [("n", "o")]))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|endoftext|>").save_pretrained(folder)


def transformers_logits(model, tokens):
    import torch

    with torch.no_grad():
        return model(torch.tensor([list(tokens)])).logits[0].numpy()


def convert(*commands):
    """Run llama.cpp's converters in one process, since each process pays for importing torch.

    A command is a list such as ["convert_hf_to_gguf.py", folder, "--outfile", path, "--outtype", "f32"].
    """
    from tests.llama_cpp_source import llama_cpp_source

    arguments = [str(llama_cpp_source()), json.dumps(commands, default=str)]
    done = subprocess.run(
        [sys.executable, "-m", "tests.oracles", *arguments], cwd=ROOT, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr[-4000:]


def hf_to_gguf(folder, path, outtype="f32", *flags):
    """A command for `convert`."""
    return ["convert_hf_to_gguf.py", folder, "--outfile", path, "--outtype", outtype, *flags]


@cache
def llama_cpp():
    """llama.cpp's C interface, silenced."""
    import llama_cpp as library
    from llama_cpp._logger import set_verbose

    set_verbose(False)
    library.llama_backend_init()
    return library


def quantise(source, target, kind, pure=True):
    """With llama.cpp's quantiser. `kind` is a file type such as "Q4_K_M". `pure` gives every matrix one type."""
    library = llama_cpp()
    settings = library.llama_model_quantize_default_params()
    settings.ftype = getattr(library, "LLAMA_FTYPE_ALL_F32" if kind == "F32" else f"LLAMA_FTYPE_MOSTLY_{kind}")
    settings.pure, settings.allow_requantize, settings.nthread = pure, True, 1
    assert library.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(settings)) == 0
    return target


class LlamaCpp:
    """One context of llama.cpp. Keywords set its parameters."""

    def __init__(self, path, threads=1, context=512, sequences=1, **parameters):
        self._library = library = llama_cpp()
        self._model = library.llama_model_load_from_file(bytes(path), library.llama_model_default_params())
        assert self._model, f"llama.cpp cannot load {path}"
        settings = library.llama_context_default_params()
        settings.n_ctx, settings.n_seq_max = context * sequences, sequences
        settings.n_threads = settings.n_threads_batch = threads
        for name, value in parameters.items():
            setattr(settings, name, value)
        self._context = library.llama_init_from_model(self._model, settings)
        assert self._context, f"llama.cpp refuses {parameters}"
        self._vocabulary = library.llama_vocab_n_tokens(library.llama_model_get_vocab(self._model))
        self._batch = library.llama_batch_init(context, 0, 1)

    def adapt(self, path, scale):
        adapter = self._library.llama_adapter_lora_init(self._model, bytes(path))
        assert adapter, f"llama.cpp cannot load {path}"
        adapters = (self._library.llama_adapter_lora_p_ctypes * 1)(adapter)
        assert self._library.llama_set_adapters_lora(self._context, adapters, 1, (ctypes.c_float * 1)(scale)) == 0

    def decode(self, entries):
        """One step over (sequence, position, token, wants logits). The result lasts until the next step."""
        batch = self._batch
        batch.n_tokens = len(entries)
        for index, (sequence, position, token, wanted) in enumerate(entries):
            batch.token[index], batch.pos[index], batch.logits[index] = int(token), position, wanted
            batch.n_seq_id[index], batch.seq_id[index][0] = 1, sequence
        assert self._library.llama_decode(self._context, batch) == 0
        shape = sum(entry[3] for entry in entries), self._vocabulary
        return np.ctypeslib.as_array(self._library.llama_get_logits(self._context), shape)

    def logits(self, tokens):
        self.clear()
        return self.decode([(0, position, token, True) for position, token in enumerate(tokens)]).copy()

    def clear(self):
        self._library.llama_memory_clear(self._library.llama_get_memory(self._context), False)

    def close(self):
        self._library.llama_batch_free(self._batch)
        self._library.llama_free(self._context)
        self._library.llama_model_free(self._model)


def llama_cpp_logits(path, tokens, lora=None, lora_scale=1.0):
    """With a float32 KV cache and plain attention, which is llama.cpp at its most exact."""
    peer = LlamaCpp(path, type_k=0, type_v=0, flash_attn_type=0)
    try:
        if lora:
            peer.adapt(lora, lora_scale)
        return peer.logits(tokens)
    finally:
        peer.close()


def _run_converters(source, commands):
    sys.path[:0] = [source, f"{source}/gguf-py"]
    from conversion.base import TextModel

    recognise = TextModel.get_vocab_base_pre

    def recognise_tiny(self, tokenizer):
        # The converter knows pre-tokenizers by the hash of a text's ids, so only with their real vocabularies.
        return "gpt-2" if len(tokenizer) < 1000 else recognise(self, tokenizer)

    TextModel.get_vocab_base_pre = recognise_tiny
    for script, *arguments in commands:
        sys.argv = [script, *arguments]
        runpy.run_path(f"{source}/{script}", run_name="__main__")


if __name__ == "__main__":
    _run_converters(sys.argv[1], json.loads(sys.argv[2]))
