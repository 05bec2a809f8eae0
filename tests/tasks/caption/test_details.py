"""A detailed caption has only the facts that the model is sure of."""

import re

import numpy as np
import pytest

from tests.tasks.caption.replies import PHOTO, answer_from, caption
from vlm_pipeline.images.colour_names import main_colours
from vlm_pipeline.tasks.caption.doubts import sure_part
from vlm_pipeline.tasks.caption.nouns import chances_in, mentions_in

BEACH = {
    "happening": 'A man with a dog on a bench near a sign that says "Beware".',
    "two sentences": " a poodle, a boat/kite, a fork/spoon, a chair and an umbrella. There are trees/cars and hills.",
    "List the objects": " cup, bowl/bottle, clouds.",
    "color is the dog": "Brown",
    "color is the bench": "Green~",
    "color is the boat": "Orange",
    "color is the jacket": "Blue",
    "made of": "Wood",
    "wearing": " Jacket/hat",
    "background": "Hills",
    "there a cup": 0.9,
    "there a hat": 0.5,
    "there a bowl": 0.98,  # That is enough for a likely thing,
    "there a bottle": 0.98,  # but not for a runner-up.
    "there cars": 0.1,
    "there an umbrella": 0.1,
    "there ": 0.999,
}


def test_a_detailed_caption_has_only_what_the_model_is_sure_of():
    assert caption(BEACH, style="detailed") == (
        "A man with a dog on a bench near a sign. The dog is brown. The bench is made of wood. "
        "The man is wearing a blue jacket. There is also an orange boat, a fork, a bowl and a kite. "
        "The surroundings include trees. In the background are hills. There are clouds in the sky."
    )


def test_a_brief_caption_gains_its_setting_and_colours_and_no_guess():
    picture = PHOTO.copy()
    picture[:20, :32], picture[20:, 32:] = (40, 160, 40), (40, 160, 40)
    replies = {"happening": "A dog.", "indoors or": "Outdoors", "day or": "Night"}
    expected = r"A dog\. The scene is outdoors, at night\. The main colors are (blue and green|green and blue)\."
    assert re.fullmatch(expected, caption(replies, picture, style="detailed"))
    assert caption(replies | {"indoors or": "Indoors~"}, style="detailed") == "A dog."


def test_a_picture_without_colours_is_called_black_and_white_and_its_things_get_none():
    grey = np.repeat(PHOTO[..., 1:2], 3, axis=2)
    replies = {"happening": "A dog.", "color": "Brown"}
    assert caption(replies, grey, style="detailed") == "A dog. The picture is in black and white."


def test_letterbox_bars_and_a_mixture_give_no_main_colour():
    sample = np.zeros((30, 10, 3), np.uint8)
    sample[10:20] = (200, 20, 20)
    sample[10:20, 0] = (20, 20, 200)
    assert main_colours(sample) == ["red"]
    assert main_colours(np.random.default_rng(0).integers(0, 256, (30, 30, 3), np.uint8) // 128 * 255) == []


@pytest.mark.parametrize("limit", [1, 5, 8, 14, 20, 27])
def test_max_words_leaves_whole_sentences(limit):
    text = caption(BEACH, style="detailed", max_words=limit)
    assert limit - 7 <= len(text.split()) <= limit
    assert text.startswith("A") and (limit == 1 or text.endswith("."))


@pytest.mark.parametrize(
    ("said", "kept"),
    [
        ("A rare~ bird is on a branch.", "A rare bird is on a branch."),
        ("A train is passing~ through a tunnel.", "A train."),
        ("Two black and white~ cows are grazing.", "Two black and white cows are grazing."),
        ("A table is covered with food~.", "A table."),
        ("A man rides a horse while a woman is watching~.", "A man rides a horse."),
        ("Two boats are docked next~ to each other.", "Two boats are docked."),
        ("A desk with a lamp, a pen, and a cake~.", "A desk with a lamp and a pen."),
        ("A black and white~ cat on a mat~.", "A black and white cat."),
        ("A cat on a mat in front of a door~.", "A cat on a mat."),
        ("On a desk is a cup~.", "On a desk is a cup."),
        ("A meter is in the left corner.", "A meter."),
        ("A beach on December 18.", "A beach."),
        ("A boy is holding a can of Acme beans.", "A boy is holding a can."),
        ("A boy is holding a can of Printed beans.", "A boy is holding a can of Printed beans."),
        ('A cat on a sign that says~ "Exit~".', 'A cat on a sign that says "Exit".'),
    ],
)
def test_the_first_sentence_ends_before_its_first_doubt(said, kept):
    answer = answer_from(said)
    assert sure_part(answer.text, answer, lambda word: word == "Printed") == kept


def test_a_text_names_a_thing_by_any_of_its_words_but_not_as_a_qualifier():
    text = 'Two women hold dog food near buses, a teddy bear, computer monitors and a sign that says "Cat".'
    assert [each.phrase for _, each in mentions_in(text)] == ["people", "buses", "a teddy bear", "monitors", "a sign"]


def test_a_verb_names_no_thing():
    assert [each.phrase for _, each in mentions_in("A man watches sheep in scarves.")] == [
        "a person",
        "sheep",
        "scarves",
    ]


def test_a_crowd_wears_nothing_in_common():
    assert caption({"happening": "A crowd.", "wearing": " Shirt", "there ": 0.999}, style="detailed") == "A crowd."


def test_the_end_of_a_compound_proposes_nothing():
    chances = chances_in(answer_from(" a hot plate/dog and a knife/fork."))
    assert {each.phrase: round(chance, 2) for each, chance in chances.items()} == {
        "a plate": 0.99,
        "a knife": 0.99,
        "a fork": 0.1,
    }


def test_a_real_detailed_caption_is_one_line_about_its_picture(model, samples):
    (row,) = model.caption([samples / "coffee.png"], style="detailed", detail="low")
    assert 15 <= len(row["caption"].split()) <= 100 and "\n" not in row["caption"]
    assert "coffee" in row["caption"] and not re.search(r"\b(person|laptop|image)\b", row["caption"])
