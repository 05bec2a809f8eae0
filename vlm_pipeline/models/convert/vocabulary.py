"""A checkpoint's tokenizer and chat template as GGUF metadata."""

import json
import unicodedata
from typing import Any

import tokenizers
from gguf import TokenType

from vlm_pipeline.decoders.gguf.text.bpe import COMPOSES, ByteLevelBpe
from vlm_pipeline.errors import ModelError
from vlm_pipeline.models.convert.checkpoint import Checkpoint

SAMPLE = "It's  12345 café's e\u0301 नमस्ते,\n\n  WE'LL see... (HelloWorld) ٣٤/x\t你好! \ufb01\r\n"
KNOWN = ("smollm", "gpt-2", "llama-bpe", "qwen2", "qwen35", "tekken")
OTHER_ROUTE = "Convert it with llama.cpp's convert_hf_to_gguf.py, and pass the .gguf file as [[model]]."


def vocabulary_metadata(checkpoint: Checkpoint, size: int) -> dict[str, Any]:
    described = checkpoint.json("tokenizer.json", required=True)
    model = described["model"]
    if model["type"] != "BPE" or model.get("byte_fallback"):
        raise ModelError(f"{checkpoint.folder} has a tokenizer that is not byte-level BPE. {OTHER_ROUTE}")
    tokens, types = [f"[PAD{index}]" for index in range(size)], [int(TokenType.UNUSED)] * size
    if (needed := max(model["vocab"].values()) + 1) > size:
        raise ModelError(
            f"{checkpoint.folder} has a tokenizer of {needed:,} tokens but embeddings for {size:,}. "
            "Use the tokenizer.json that was published with these weights."
        )
    for text, index in model["vocab"].items():
        tokens[index], types[index] = text, int(TokenType.NORMAL)
    for added in _added_tokens(checkpoint, described):
        if added["id"] >= size:  # added by a processor after training, so the model neither reads nor writes it
            continue
        kind = TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
        tokens[added["id"]], types[added["id"]] = added["content"], int(kind)
    metadata = {
        "tokenizer.ggml.model": "gpt2",
        **_text_rules(checkpoint, described),
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": types,
        "tokenizer.ggml.merges": [each if isinstance(each, str) else " ".join(each) for each in model["merges"]],
        "tokenizer.ggml.add_bos_token": _adds_bos(described.get("post_processor") or {}),
        "tokenizer.chat_template": _chat_template(checkpoint),
        **_special_ids(checkpoint, tokens),
    }
    return {key: value for key, value in metadata.items() if value not in (None, [])}


def _added_tokens(checkpoint: Checkpoint, described: dict[str, Any]) -> list[dict[str, Any]]:
    """transformers gathers them from three files, and tokenizer.json does not always have all."""
    listed = checkpoint.json("added_tokens.json")
    configured = checkpoint.json("tokenizer_config.json").get("added_tokens_decoder", {})
    return [
        *({"id": index, "content": text, "special": True} for text, index in listed.items()),
        *described["added_tokens"],
        *({"id": int(index), "special": False} | token for index, token in configured.items()),
    ]


def _text_rules(checkpoint: Checkpoint, described: dict[str, Any]) -> dict[str, Any]:
    """The pre-tokenizer and the normaliser. They are told by behaviour, since one rule can be spelt in many ways."""
    bare = {**described, "added_tokens": [], "model": {"type": "BPE", "vocab": {}, "merges": []}}
    theirs = tokenizers.Tokenizer.from_str(json.dumps(bare))
    words = theirs.pre_tokenizer and theirs.pre_tokenizer.pre_tokenize_str(SAMPLE)
    normalised = theirs.normalizer.normalize_str(SAMPLE) if theirs.normalizer else SAMPLE
    if normalised not in (SAMPLE, unicodedata.normalize("NFC", SAMPLE)):
        raise ModelError(f"{checkpoint.folder} has a text normaliser other than NFC. {OTHER_ROUTE}")
    for name in KNOWN:
        rules: dict[str, Any] = {"tokenizer.ggml.pre": name}
        ours = ByteLevelBpe(rules, {})
        if ours.model.pre_tokenizer.pre_tokenize_str(SAMPLE) == words:
            return rules if ours.normalise(SAMPLE) == normalised else rules | {COMPOSES: normalised != SAMPLE}
    raise ModelError(f"{checkpoint.folder} has a pre-tokenizer that is not known. {OTHER_ROUTE}")


def _adds_bos(processor: dict[str, Any]) -> bool:
    steps = processor.get("processors", [processor])
    return any("SpecialToken" in step["single"][0] for step in steps if "single" in step)


def _chat_template(checkpoint: Checkpoint) -> str | None:
    if (path := checkpoint.folder / "chat_template.jinja").exists():
        return path.read_text(encoding="utf-8")
    template = (checkpoint.json("chat_template.json") or checkpoint.json("tokenizer_config.json")).get("chat_template")
    if isinstance(template, list):
        return next((str(each["template"]) for each in template if each["name"] == "default"), None)
    return template


def _special_ids(checkpoint: Checkpoint, tokens: list[str]) -> dict[str, int]:
    settings, ids = checkpoint.json("tokenizer_config.json"), {}
    for role in ("bos", "eos"):
        token = settings.get(f"{role}_token")
        if (text := token["content"] if isinstance(token, dict) else token) in tokens:
            ids[role] = tokens.index(text)
    # The model may end its answers on more tokens than the tokenizer names. GGUF has room for three.
    declared = checkpoint.json("generation_config.json").get("eos_token_id")
    ends = [ids.pop("eos", None), *(declared if isinstance(declared, list) else [declared])]
    ids |= zip(("eos", "eot", "eom"), dict.fromkeys(end for end in ends if end is not None), strict=False)
    return {f"tokenizer.ggml.{role}_token_id": index for role, index in ids.items()}
