"""The Python interface, with real weights."""

import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pydantic
import pytest
from PIL import Image

import vlm_pipeline as vp
from tests.scripted import scripted_pipeline

ANIMAL = "What animal is this?"
QUICK = {"detail": "low", "max_new_tokens": 12}


def test_public_names_are_deliberate():
    assert set(vp.__all__) == {
        "Answer", "Chunk", "ContextOverflowError", "ImageError", "InputError", "Model", "ModelError", "VlmError",
        "Extraction", "Index", "WrongDocumentError", "load", "read_image", "read_video",
    }  # fmt: skip
    assert all(getattr(vp, name) for name in vp.__all__)
    assert set(dir(vp)) == {*vp.__all__, "__version__"}


def test_a_structured_answer_is_parsed():
    class Pet(pydantic.BaseModel):
        legs: int

    class Spider(Pet):
        @pydantic.field_validator("legs")
        def has_eight(cls, legs):
            raise ValueError("too few legs")

    model = vp.Model(scripted_pipeline(lambda *_: ['{"legs": 4}']))
    assert model.ask("Go.").parsed is None
    assert model.ask("Go.", schema="legs int", extraction="joint").parsed == {"legs": 4}
    assert model.stream("Go.", schema=Pet, extraction="joint").collect().parsed == Pet(legs=4)
    refused = model.ask("Go.", schema=Spider, extraction="joint")
    assert refused.parsed is None and "too few legs" in refused.notes[-1]


def test_answers_about_a_photo(model, samples):
    answer = model.ask(ANIMAL, images=[samples / "chelsea.png"], **QUICK)
    assert "cat" in answer.text.lower()
    assert answer.finish_reason == "stop"
    assert answer.prompt_tokens == 80
    assert answer.images == ("one 512x512 view, 64 tokens",)
    assert answer.timings.prefill > 0


def test_default_detail_reads_a_receipt(model, samples):
    assert "26.75" in model.ask("What is the total?", images=[samples / "receipt.png"]).text


def test_every_kind_of_source_gives_the_same_answer(model, samples):
    path = samples / "chelsea.png"
    sources = [path, str(path), path.read_bytes(), Image.open(io.BytesIO(path.read_bytes())), vp.read_image(path)]
    assert len({model.ask(ANIMAL, images=source, **QUICK).text for source in sources}) == 1


def test_stream_adds_up_to_the_answer(model, samples):
    chunks = list(model.stream("Describe this image.", images=[samples / "chelsea.png"], **QUICK))
    answer = chunks[-1].answer
    assert len(chunks) > 5
    assert "".join(chunk.text for chunk in chunks) == answer.text
    assert (answer.finish_reason, answer.completion_tokens) == ("length", 12)


def test_closing_a_stream_cancels_it(model):
    stream = model.stream("Write a very long story about a dragon.", max_new_tokens=4000)
    next(stream)
    stream.close()
    assert stream.collect().finish_reason == "cancelled"
    assert model.pipeline.decoder.runner.kv.used_bytes == 0


def test_a_follow_up_reuses_the_image_and_the_prefix(model, samples):
    chat = model.chat()
    first = chat.ask("What is in the cup?", images=[samples / "coffee.png"], **QUICK)
    second = chat.ask("What colour is the cup?", **QUICK)
    assert second.prompt_tokens > first.prompt_tokens + first.completion_tokens
    assert second.cached_tokens >= first.prompt_tokens - 15
    assert second.images == first.images


def test_another_image_is_never_answered_from_the_prefix_cache(model, samples):
    texts = [
        model.ask("What is this?", images=[samples / name], **QUICK).text for name in ("chelsea.png", "coffee.png")
    ]
    assert "cat" in texts[0].lower()
    assert "cat" not in texts[1].lower()


def test_threads_each_get_their_own_answer(model, samples):
    names = ["chelsea.png", "coffee.png"] * 3
    with ThreadPoolExecutor(len(names)) as pool:
        answers = pool.map(lambda name: model.ask("Describe this image.", images=[samples / name], **QUICK), names)
    assert ["cat" in answer.text.lower() for answer in answers] == [True, False] * 3


@pytest.mark.parametrize("marker", ["<image>", "<end_of_utterance>", "<fake_token_around_image>"])
def test_typed_markers_stay_text(model, marker):
    plain, marked = (model.ask(text, max_new_tokens=1).prompt_tokens for text in ("Say:", f"Say:{marker}"))
    assert marked > plain + 1


def test_system_prompt_reaches_the_model(model):
    plain, told = (model.ask("Hi", system=system, max_new_tokens=1) for system in (None, "Answer in French."))
    assert told.prompt_tokens > plain.prompt_tokens + 4


def test_choices_and_schema(model, samples):
    cat = [samples / "chelsea.png"]
    chosen = model.ask(ANIMAL, cat, detail="low", choices=["dog", "cat", "horse"])
    assert (chosen.text, chosen.confidence > 0.5) == ("cat", True)
    with pytest.raises(vp.VlmError, match="cut off"):
        model.ask(ANIMAL, cat, detail="low", schema="animal, colour", max_new_tokens=1)


def test_a_choice_gains_nothing_from_starting_like_the_free_answer(model, samples):
    def choose(question, choices):
        return model.ask(question, [samples / "chelsea.png"], detail="low", choices=choices).text

    assert choose("What is in this image?", "cat,dog,ape") == "cat"  # "A cat is..."
    assert choose("How many cats are there? Answer with a number.", "1,1.5,2") == "1"  # "1."


def test_a_prompt_over_the_context_fails_at_the_call(model):
    with pytest.raises(vp.ContextOverflowError, match="8192"):
        model.stream("word " * 9000)


def test_too_many_images_are_refused_before_any_is_encoded(model):
    with pytest.raises(vp.InputError, match="8192"):
        model.stream("Compare.", [np.zeros((8, 8, 3), np.uint8)] * 200, detail="low")


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"max_tokens": 3}, "max_new_tokens"),
        ({"detail": "best"}, "auto, low, high"),
        ({"temperature": float("nan")}, "`temperature`"),
        ({"max_new_tokens": 0}, "from 1"),
        ({"norm_mean": (0.5, 0.5, 0.5)}, "`norm_std`"),
        ({"image_background": "1,2"}, "R,G,B"),
        ({"frames": 3}, "`video`"),
        ({"video": "absent.mp4"}, "absent.mp4"),
        ({"pages": "1"}, "`images`"),
    ],
)
def test_bad_options_are_named(model, keywords, message):
    with pytest.raises(vp.InputError, match=message):
        model.ask("Hi", **keywords)
