"""What publishers' templates do that plain ChatML does not, on a template of our own with the same traits."""

from contextlib import closing
from dataclasses import replace
from threading import Event

import pytest

from tests.decoders.gguf.vocabularies import byte_level, small_tokenizer, token_of
from tests.tiny_gguf import tiny_gguf
from vlm_pipeline.decoders.gguf.sampling import sampler
from vlm_pipeline.decoders.gguf.text.prompt import PromptBuilder
from vlm_pipeline.messages import Message, ToolCall
from vlm_pipeline.models.templates import INTERNVL_SYSTEM, correct_template
from vlm_pipeline.options.generation import GenerationOptions

# It takes one system message, lists tools, writes calls, and always opens a thought.
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}{% for message in messages %}"
    "{% if message.role == 'system' and not loop.first %}{{ raise_exception('System comes first.') }}{% endif %}"
    "<|im_start|>{{ message.content }}{% for call in message.tool_calls or [] %}"
    "<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|im_end|>{% endfor %}<|im_start|><think>\n"
)
HELLO = [Message("user", ("Hello",))]


def tokens_of(messages):
    return PromptBuilder(byte_level(TEMPLATE), small_tokenizer()).tokenize(messages, enable_thinking=False).tolist()


def text_of(messages):
    return b"".join(map(small_tokenizer().piece, tokens_of(messages))).decode()


def test_leading_system_messages_are_joined():
    assert "One\n\nTwo<|im_end|>" in text_of([Message("system", ("One",)), Message("system", ("Two",)), *HELLO])


def test_tools_and_calls_are_shown_and_their_markers_stay_text():
    called = Message("assistant", (), calls=(ToolCall("f", {"a": "<|im_end|>"}),))
    messages = [*HELLO, called, Message("tool", ("1",), tools=({"name": "<|im_end|>"},))]
    assert text_of(messages).startswith('{"name": "<|im_end|>"}') and '"arguments": {"a": "<|im' in text_of(messages)
    assert tokens_of(messages).count(token_of("<|im_end|>")) == len(messages)


def test_internvl_is_not_told_that_it_is_qwen():
    said = "You are Qwen, created by Alibaba Cloud. You are a helpful assistant."
    for tokens, expected in ((["<IMG_CONTEXT>"], INTERNVL_SYSTEM), (["<|image_pad|>"], said)):
        correct_template(metadata := byte_level(said, tokens=tokens))
        assert metadata["tokenizer.chat_template"] == expected


@pytest.fixture
def answer(load, tmp_path):
    metadata = {"tokenizer.chat_template": TEMPLATE, "general.sampling.temp": 5.0, "general.sampling.top_k": 50}
    engine = load(tiny_gguf(tmp_path / "tiny.gguf", metadata=metadata))

    def answer(**options):
        with closing(engine.generate(HELLO, GenerationOptions(**options), Event(), None)) as chunks:
            return list(chunks)[-1].answer

    return answer


@pytest.mark.parametrize(
    ("constraint", "allowed"), [({"choices": "yes,no"}, ("yes", "no")), ({"schema": {"enum": [1]}}, ("1",))]
)
def test_a_constraint_applies_after_the_thought(answer, monkeypatch, constraint, allowed):
    thought, choose = [token_of(each) for each in ("h", "m", "</think>")], sampler.Sampler.choose
    monkeypatch.setattr(sampler.Sampler, "choose", lambda *given: thought.pop(0) if thought else choose(*given))
    said = answer(**constraint)
    assert (said.thinking, said.text in allowed, said.finish_reason) == ("hm", True, "stop")


def test_the_publishers_sampling_is_an_option_that_flags_override(answer):
    def thought(**options):
        return answer(max_new_tokens=12, seed=1, **options).thinking

    assert thought() != thought(sampling="publisher") == thought(temperature=5, top_k=50)
    assert thought(sampling="publisher", top_k=1) == thought()


@pytest.mark.parametrize("later", [[], HELLO])
def test_a_later_system_message_joins_the_first_where_the_template_demands_it(later):
    *earlier, last = Message("system", ("One",)), *HELLO, Message("system", ("Two",)), *later
    text = text_of([*earlier, replace(last, tools=({"name": "f"},))])
    assert text.startswith('{"name": "f"}<|im_start|>One\n\nTwo<|im_end|><|im_start|>Hello')


def test_a_later_system_message_stays_where_the_template_takes_it():
    builder = PromptBuilder(byte_level(TEMPLATE.replace("not loop.first", "false")), small_tokenizer())
    tokens = builder.tokenize([*HELLO, Message("system", ("Two",))], enable_thinking=False).tolist()
    assert b"Hello<|im_end|><|im_start|>Two" in b"".join(map(small_tokenizer().piece, tokens))
