"""Small vocabularies for tests of the text side of the GGUF engine."""

from functools import cache

import numpy as np
from tokenizers import pre_tokenizers

from vlm_pipeline.decoders.gguf.text.tokenizer import Tokenizer

CONTROL = ["<|im_start|>", "<|im_end|>", "<image>", "<frame>", "<s>"]
USER_DEFINED = ["<think>", "</think>", "<table>"]
WORDS = ["yes", "Yes", "Ġyes", "ĠYes", "no", "No", "Ġno", "ĠNo", "cat", "Ġcat", "Ġfood", "ĊĊ"]

CHATML = (
    "{% for message in messages %}{{ '<|im_start|>' + message.role + '\n' + message.content }}"
    "<|im_end|>{{ '\n' }}{% endfor %}<|im_start|>assistant{{ '\n' }}"
)


def byte_level(template=CHATML, **overrides):
    """Metadata for every byte, a few whole words and some added tokens. Keywords set `tokenizer.ggml.*`."""
    ordinary = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *WORDS]
    tokens = [*ordinary, *CONTROL, *USER_DEFINED]
    fields = {
        "model": "gpt2",
        "pre": "llama-bpe",
        "tokens": tokens,
        "token_type": np.array([1] * len(ordinary) + [3] * len(CONTROL) + [4] * len(USER_DEFINED)),
        "merges": ["n o"],
        "bos_token_id": tokens.index("<s>"),
        "eos_token_id": tokens.index("<|im_end|>"),
        "add_bos_token": False,
    }
    metadata = {f"tokenizer.ggml.{name}": value for name, value in (fields | overrides).items()}
    return metadata | {"tokenizer.chat_template": template}


@cache
def small_tokenizer():
    return Tokenizer(byte_level())


def token_of(text):
    (token,) = small_tokenizer().encode(text, special=True)
    return token
