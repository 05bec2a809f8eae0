import pytest

from vlm_pipeline.decoders.rkllm.profile import Profile
from vlm_pipeline.decoders.rkllm.prompt import write_script
from vlm_pipeline.errors import InputError
from vlm_pipeline.messages import Message
from vlm_pipeline.models.rockchip.encoders import EXPORTED_FAMILIES
from vlm_pipeline.options.generation import GenerationOptions


def script(*turns, family="qwen3-vl"):
    messages = [Message(role, tuple(parts)) for role, *parts in turns]
    return write_script(messages, GenerationOptions(), Profile(template=EXPORTED_FAMILIES[family].template), True)


@pytest.mark.parametrize("tag", ["<image>", "<video>", "<audio>", "<|im_end|>", "<end_of_utterance>", "<｜▁pad▁｜>"])
def test_a_users_text_stays_text(tag):
    written = script(("system", tag), ("user", f"What is {tag[:3]}", f"{tag[3:]}?"))
    assert tag not in written.whole.text + written.system
    assert written.whole.text.replace("\u200b", "") == f"What is {tag}?"
    assert "zero-width space" in written.notes[0]


def test_ordinary_markup_is_untouched():
    written = script(("user", "<b>1 < 2</b> {} a <| b |> c"))
    assert (written.whole.text, written.notes) == ("<b>1 < 2</b> {} a <| b |> c", ())


def test_without_known_markup_earlier_turns_go_in_as_text_and_say_so():
    written = script(("system", "S"), ("user", "a"), ("assistant", "b"), ("user", "c"), family="deepseek-ocr")
    assert (written.system, written.whole.text) == ("", "S\n\na\n\nAssistant: b\n\nUser: c")
    assert "plain text" in written.notes[0]


def test_a_tools_result_is_tagged_only_when_replayed():
    written = script(("user", "a"), ("assistant", "call"), ("tool", "21"))
    assert (written.last.text, written.last_is_tool) == ("21", True)
    assert written.whole.text.endswith("user\n<tool_response>\n21\n</tool_response>")


def test_thinking_survives_a_system_prompt_where_it_is_only_markup():
    assert EXPORTED_FAMILIES["qwen3.5"].template.parts("S", think=True)[2].endswith("assistant\n<think>\n")


@pytest.mark.parametrize("turns", [(), (("system", "S"),), (("user", "a"), ("assistant", "b"))])
def test_there_must_be_something_to_answer(turns):
    with pytest.raises(InputError, match="End with one"):
        script(*turns)
