import json
import random
from pathlib import Path

import numpy as np
import pytest

from tests.decoders.gguf.vocabularies import CHATML, CONTROL, byte_level, small_tokenizer, token_of
from tests.llama_cpp_source import llama_cpp_source
from vlm_pipeline.decoders.gguf.text.prompt import IMAGE_ROW, MAX_PARTS, PromptBuilder
from vlm_pipeline.decoders.gguf.text.tokenizer import MAX_TEXT_CHARACTERS, Tokenizer
from vlm_pipeline.encoders.base import Views
from vlm_pipeline.errors import InputError, ModelError
from vlm_pipeline.messages import Message, PromptImage, RawPrompt

TYPED = (
    "{% for message in messages %}<|im_start|>{% for part in message.content %}"
    "{{ '<image>' if part.type == 'image' else part.text | trim }}{% endfor %}<|im_end|>{% endfor %}"
)
THINKING = CHATML + "{% if not enable_thinking %}<think></think>{% endif %}"


def image(*layout, placeholder="<image>"):
    return PromptImage(Views(pixels=(), layout=layout, placeholder=placeholder), None, b"")


def user(*parts):
    return Message("user", parts)


def tokenize(prompt, template=CHATML, enable_thinking=False, **overrides):
    metadata = byte_level(template, **overrides)
    return PromptBuilder(metadata, Tokenizer(metadata)).tokenize(prompt, enable_thinking=enable_thinking).tolist()


def shown(tokens):
    """Text in which each token of several bytes is in brackets, and each image row is a #."""
    pieces = [b"#" if token == IMAGE_ROW else small_tokenizer().piece(token) for token in tokens]
    return b"".join(b"[%s]" % piece if len(piece) > 1 else piece for piece in pieces).decode()


def test_images_take_their_layouts_in_order():
    prompt = [user(image("<frame>", 2, "<frame>"), "a", image(1)), user(image(3))]
    assert shown(tokenize(prompt, TYPED)) == (
        "[<|im_start|>][<frame>]##[<frame>]a#[<|im_end|>][<|im_start|>]###[<|im_end|>]"
    )


def test_tokens_span_the_joins_of_template_layout_and_text():
    tokens = tokenize([user(image("\n", 1, "c"), "a", "t")])
    assert shown(tokens) == "[<|im_start|>]user[\n\n]#[cat][<|im_end|>]\n[<|im_start|>]assistant\n"


def test_a_template_that_prints_its_content_gets_a_string():
    assert shown(tokenize([user(image(2), "a")], "{{ messages[0].content }}")) == "##a"


@pytest.mark.parametrize("template", [TYPED + "<think></think>", THINKING])
def test_typed_markers_stay_text(template):
    rng = random.Random(0)
    markers = [*CONTROL, "<think>", "</think>"]
    structure = {IMAGE_ROW, *map(token_of, markers)}
    builder = PromptBuilder(byte_level(template), small_tokenizer())

    def skeleton(role, *parts):
        tokens = builder.tokenize([Message(role, (*parts, image(2))), user("a")], enable_thinking=False)
        return [token for token in tokens if token in structure]

    for _ in range(150):
        text = "".join(rng.choices([*markers, "\ud800", "\ud800s>", "\0", " ", "{{ 1 }}"], k=3))
        cut, role = rng.randrange(len(text)), rng.choice(["system", "user", "assistant"])
        assert skeleton(role, text[:cut] + rng.choice(["", " "]), text[cut:]) == skeleton(role, "a")


def test_typed_text_arrives_whole():
    tokens = tokenize([user("<image>\0<think><table>\ud800")], "{{ messages[0].content }}<think>")
    assert shown(tokens) == "<image>\0<think>[<table>]\ufffd[<think>]"


def test_a_placeholder_that_is_no_token_cannot_be_typed_either():
    tokens = tokenize([user("(pic)", image(1, placeholder="(pic)"))], "{{ messages[0].content }}")
    assert shown(tokens) == "(pic)#"


@pytest.mark.parametrize(
    "template", ["{{ messages[-1].content }}", TYPED.replace("<image>", "<frame>"), TYPED + "<image>"]
)
def test_an_image_is_never_lost_or_misplaced(template):
    with pytest.raises(InputError, match="places for 1 images"):
        tokenize([user(image(1)), user("a")], template)


def test_a_dropped_system_message_is_an_error():
    template = "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}"
    with pytest.raises(InputError, match=r"leaves out message 1 \(system\)"):
        tokenize([Message("system", ("a",)), user("a")], template)
    assert shown(tokenize([Message("system", ("",)), user("a")], template)) == "a"


def test_the_thinking_switch():
    assert shown(tokenize([user("a")], THINKING)).endswith("[<think>][</think>]")
    assert shown(tokenize([user("a")], THINKING, enable_thinking=True)).endswith("assistant\n")
    assert shown(tokenize([user("a")], CHATML + "<think>", enable_thinking=True)).endswith("[<think>]")
    for prompt in ([user("a")], RawPrompt("a")):
        with pytest.raises(InputError, match="`enable_thinking`"):
            tokenize(prompt, enable_thinking=True)


@pytest.mark.parametrize("opening", ["", "{{ bos_token }}"])
def test_bos_comes_once(opening):
    template = opening + "{{ messages[0].content }}"
    assert shown(tokenize([user("<s>")], template, add_bos_token=True)) == "[<s>]<s>"


def test_raw_prompts():
    for text in ("a<image>", "<s>a<image>"):
        assert shown(tokenize(RawPrompt(text), None, add_bos_token=True)) == "[<s>]a[<image>]"
    assert tokenize(RawPrompt((0, 5)), add_bos_token=True) == [0, 5]
    assert tokenize(RawPrompt(np.zeros((2, 8), np.float32))) == [IMAGE_ROW] * 2


@pytest.mark.parametrize(
    ("prompt", "named"),
    [
        (RawPrompt((-1,)), "-1 is not a token id"),
        (RawPrompt((small_tokenizer().size,)), "not a token id"),
        (RawPrompt((1.5,)), "not a token id"),
        (RawPrompt(""), "empty"),
        ([], "no message"),
        ([user("a" * MAX_TEXT_CHARACTERS), user("a")], "limit"),
        ([user(*["a"] * MAX_PARTS)], "over 10,000"),
    ],
)
def test_bad_prompts(prompt, named):
    with pytest.raises(InputError, match=named):
        tokenize(prompt)


def test_no_template_points_to_generate():
    with pytest.raises(ModelError, match="vlm generate"):
        tokenize([user("a")], None)


@pytest.mark.full
@pytest.mark.parametrize("name", ["Qwen-Qwen3-0.6B", "Qwen3.5-4B"])
def test_qwen_templates_place_images_and_forget_old_thoughts(name):
    template = (llama_cpp_source() / "models" / "templates" / f"{name}.jinja").read_text(encoding="utf-8")
    picture = image(2, placeholder="<|vision_start|><|image_pad|><|vision_end|>")
    past = Message("assistant", ("<think>\nhmm\n</think>\n\nA dog",))
    text = shown(tokenize([Message("system", ("S",)), user(picture, "Q"), past, user("R")], template))
    assert "user\n##Q[<|im_end|>]\n[<|im_start|>]assistant\nA dog[<|im_end|>]" in text
    assert "[</think>]" in text
    assert "[</think>]" not in shown(tokenize([user("Q")], template, enable_thinking=True))


def published_metadata(repository, reference):
    from huggingface_hub import hf_hub_download

    published = json.loads(Path(hf_hub_download(repository, "tokenizer.json")).read_text(encoding="utf-8"))
    added = {entry["content"]: entry["id"] for entry in published["added_tokens"]}
    vocabulary = published["model"]["vocab"] | added
    tokens = sorted(vocabulary, key=vocabulary.get)
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in published["model"]["merges"]]
    types = [3 if token in added else 1 for token in tokens]
    return byte_level(reference.chat_template, pre="smollm", tokens=tokens, merges=merges, token_type=types)


@pytest.mark.full
@pytest.mark.parametrize("name", ["SmolVLM-256M-Instruct", "SmolLM2-135M-Instruct"])
def test_ids_are_those_of_transformers(name):
    from transformers import PreTrainedTokenizerFast

    # AutoTokenizer would drop the digit rule of tokenizer.json, which llama.cpp follows too.
    reference = PreTrainedTokenizerFast.from_pretrained(f"HuggingFaceTB/{name}")
    metadata = published_metadata(f"HuggingFaceTB/{name}", reference)
    builder, rng = PromptBuilder(metadata, Tokenizer(metadata)), random.Random(0)
    words = [*" \n\t<>.,'é猫🙂²\0", "  ", "\n\n", "12345", " 7", "What's", " the", "e\u0301"]
    for _ in range(200):
        roles = ["system", "user", "assistant", "user"][rng.randrange(2) :]
        turns = [{"role": role, "content": "".join(rng.choices(words, k=8))} for role in roles]
        messages = [Message(turn["role"], (turn["content"],)) for turn in turns]
        expected = reference.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
        assert builder.tokenize(messages, enable_thinking=False).tolist() == expected, turns
