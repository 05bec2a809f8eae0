import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

import vlm_pipeline as vp
from tests.runs.commands import write_pictures
from tests.scripted import scripted_pipeline, texts_in
from vlm_pipeline.tasks.caption.styles import STYLES, affixed
from vlm_pipeline.tasks.caption.tags import tags_in


@pytest.mark.parametrize(
    ("style", "said", "caption"),
    [
        ("short", "In this image we can see a cat. It sleeps.", "A cat."),
        ("short", "The image shows two dogs.", "Two dogs."),
        ("short", "A photo album on a desk.", "A photo album on a desk."),
        ("alt-text", '**Alt text:** "A picture of a red bus."', "A red bus."),
        ("alt-text", "A bus\nin traffic.\n\n- More", "A bus in traffic."),
        ("detailed", "This image depicts a cat. It naps. It naps.\n\nThe end.", "A cat. It naps. The end."),
        ("tags", "Keywords: Cat, cats, a bowl, and black and white.", "cat, bowl, black and white"),
        ("tags", "1. Bus\n2. Two cars\n3.", "bus, cars"),
        ("tags", "The image shows a red bus driving on a busy street.", "red bus driving, busy street"),
        ("tags", "猫、ボウル", "猫, ボウル"),
    ],
)
def test_answers_are_tidied(style, said, caption):
    assert STYLES[style].tidy(said, False) == caption


@given(
    st.lists(
        st.sampled_from(
            [*["a", "the", ",", ".", "1.", "\n", "-", "and", "cat", "dog", "red", "big", "old", "bus", "é"], *"bcdefgh"]
        )
    )
)
def test_any_text_gives_short_distinct_tags(words):
    tags = tags_in(" ".join(words), False)
    assert len(set(tags)) == len(tags) <= 25
    assert all(1 <= len(tag.split()) <= 4 and re.search(r"[^\W\d]", tag) and "," not in tag for tag in tags)


@pytest.mark.parametrize(
    ("text", "prefix", "suffix", "is_list", "joined"),
    [
        ("A bear.", "", ", film grain", False, "A bear, film grain"),
        ("A bear.", "ohwx", "Film grain.", False, "ohwx A bear. Film grain."),
        ("A bear.", "sks, ", " . Done", False, "sks, A bear. Done"),
        ("bear, grass", "ohwx", "film grain", True, "ohwx, bear, grass, film grain"),
        ("bear, grass", "Bear, ", ", grain,", True, "Bear, grass, grain"),
    ],
)
def test_prefix_and_suffix(text, prefix, suffix, is_list, joined):
    assert affixed(text, prefix, suffix, is_list) == joined


def asked_with(folder, is_steerable=True, **keywords):
    write_pictures(folder, 1)
    pipeline = scripted_pipeline()
    pipeline.decoder.is_steerable = is_steerable
    list(vp.Model(pipeline).caption(folder, **keywords))
    return pipeline.decoder.requests[0][1]


def test_steering_gives_way_to_the_user(tmp_path):
    assert (asked_with(tmp_path).beams, asked_with(tmp_path, beams=1).beams) == (3, 1)
    sampled = asked_with(tmp_path, temperature=0.5)
    assert (sampled.temperature, sampled.beams, sampled.regex) == (0.5, None, STYLES["short"].regex)
    for other in ({"prompt": "Décris.", "style": "short"}, {"system": "In French."}, {"is_steerable": False}):
        assert not asked_with(tmp_path, **other).changed()


def test_too_few_tags_are_filled_up_from_a_description(tmp_path):
    def script(prompt, options):
        return ["1."] if texts_in(prompt) == [STYLES["tags"].prompt] else ["A red bus on a street."]

    write_pictures(tmp_path, 1)
    (row,) = vp.Model(scripted_pipeline(script)).caption(tmp_path, style="tags")
    assert (row["caption"], row["completion_tokens"]) == ("red bus, street", 2)


def test_real_captions_are_what_their_style_says(model, samples):
    def captions(style):
        rows = model.caption([samples / "chelsea.png", samples / "coffee.png"], style=style, detail="low")
        return [row["caption"] for row in rows]

    for cat, coffee in (captions("short"), captions("alt-text")):
        assert re.fullmatch(r"[A-Z][^.]*\bcat\b[^.]*\.", cat)
        assert re.fullmatch(r"[A-Z][^.]*\bcoffee\b[^.]*\.", coffee) and "image" not in coffee
    cat, coffee = (each.split(", ") for each in captions("tags"))
    assert min(len(cat), len(coffee)) >= 2 and "cat" in " ".join(cat) and "coffee" in " ".join(coffee)


def test_a_beams_cache_follows_its_tokens(model):
    """If beams were mixed up in the KV cache, the winner's probabilities would not be those of its text."""
    asked = "Write a short story about a dog."
    searched = model.ask(asked, beams=4, logprobs=0, max_new_tokens=12)
    *start, last = searched.logprobs
    again = model.ask(asked, answer_start="".join(each.token for each in start).strip(), logprobs=20, max_new_tokens=1)
    assert {each.token: each.logprob for each in again.logprobs[0].top}[last.token] == pytest.approx(
        last.logprob, abs=0.1
    )
