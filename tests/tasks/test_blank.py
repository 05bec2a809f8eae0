import io
import json

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont

import vlm_pipeline as vp
from tests.scripted import scripted_pipeline
from vlm_pipeline.images.blank import Blank, find_blank
from vlm_pipeline.tasks.blank import BLANK_NOTE


def frame(colour, noise=0, size=(640, 480), shading=0):
    """As a camera saves it."""
    across = np.linspace(-1, 1, size[0])[None, :, None]
    grain = np.random.default_rng(0).normal(0, noise, (size[1], size[0], 3))
    file = io.BytesIO()
    Image.fromarray((grain + colour - shading * across**2).clip(0, 255).astype(np.uint8)).save(file, "JPEG")
    return Image.open(file)


def with_text(image, text, at, size, colour):
    ImageDraw.Draw(image).text(at, text, colour, ImageFont.load_default(size))
    return image


def with_lights(image, *places, radius=2):
    for place in places:
        ImageDraw.Draw(image).circle(place, radius, (230, 220, 160))
    return image


@pytest.mark.parametrize(
    ("image", "blank"),
    [
        (frame(0), Blank("black")),
        (frame(255, size=(1, 1)), Blank("white")),
        (frame(128, size=(3000, 2)), Blank("gray")),
        (frame((0, 0, 200)), Blank("blue")),
        (frame(245, noise=3, shading=15), Blank("white")),
        (frame(12, noise=6, shading=8), Blank("black", is_dark=True)),
        (with_text(frame(6, 3), "2024-05-01 03:12:44", (10, 10), 18, "white"), Blank("black", True, True)),
        (with_text(frame(255, size=(1240, 1754)), "Yes", (600, 900), 18, "black"), None),
        (with_text(frame(255, size=(1240, 1754)), "Notes", (100, 60), 22, "grey"), None),
        (with_text(frame(0), "The End", (280, 230), 24, "white"), None),
        (with_lights(frame(5, 3), (300, 200)), None),
        (with_lights(frame(5, 3), (500, 30), radius=14), None),
        (with_lights(frame(5, 3), *((40 * at, 440 + at * 7 % 30) for at in range(1, 15))), None),
        (frame(150, noise=30), None),
        (frame(150, shading=60), None),
    ],
)
def test_a_frame_is_blank_only_if_nothing_can_be_seen(image, blank):
    assert find_blank(np.asarray(image)) == blank


def test_a_dim_or_hazy_photo_is_not_blank(samples):
    photo = np.asarray(Image.open(samples / "rocket.jpg"))
    assert find_blank(photo // 8) is None and find_blank(photo // 8 + 200) is None
    assert find_blank(photo // 64).is_dark


@pytest.fixture
def eager():
    """A model that finds everything."""
    pipeline = scripted_pipeline(lambda *_: ["Yes, a man."])
    pipeline.decoder.is_steerable = False
    pipeline.vision.find_blank = find_blank
    return vp.Model(pipeline)


@pytest.mark.parametrize(
    ("question", "choices", "answer"),
    [
        ("Is there a person?", (), "No. A blank black image."),
        ("Is there a black cat? Answer yes or no.", (), "No."),
        ("Is the room empty?", (), "Yes. A blank black image."),
        ("How many cars are there?", (), "0. A blank black image."),
        ("What colour is the car?", (), "A blank black image."),
        ("Is there a person?", ("Yes", "No"), "No"),
        ("Is this a blank page?", ("yes", "no"), "yes"),
        ("Is this page empty? Yes or no.", ("yes", "no"), "yes"),
        ("Is there nothing on this page?", ("yes", "no"), "yes"),
        ("Is the image too dark to see?", ("yes", "no"), "yes"),
        ("Is there an empty bottle?", ("yes", "no"), "no"),
        ("Is there a person in the dark?", ("yes", "no"), "no"),
        ("Is there a person? Say no if the room is empty.", ("yes", "no"), "no"),
        ("Is the image black?", ("yes", "no"), "yes"),
        ("Is the image white?", ("yes", "no"), "no"),
        ("Who is at the door?", ("courier", "cat", "nobody"), "nobody"),
        ("When was it taken?", ("day", "night"), "night"),
        ("What colour is this image?", (), "Yes, a man."),
        ("Write a poem.", (), "Yes, a man."),
    ],
)
def test_questions_find_nothing_in_a_blank_frame(eager, question, choices, answer):
    said = eager.ask(question, [frame(0)], choices=choices)
    assert (said.text, said.notes) == (answer, (BLANK_NOTE,))
    assert said.probabilities == {choice: choice == answer for choice in choices}


def test_choices_that_all_name_something_are_an_error(eager):
    (row,) = eager.caption([frame(0)], prompt="Which animal?", choices="cat,dog")
    assert "none of the choices" in row["error"]


def test_a_blank_frame_among_others_changes_nothing(eager, samples):
    said = eager.ask("Is there a person?", [samples / "astronaut.png", frame(0)])
    assert (said.text, said.notes) == ("Yes, a man.", ())


@pytest.mark.parametrize("style", ["short", "detailed", "alt-text", "tags"])
def test_captions_call_a_blank_frame_so(eager, style):
    white, dark = (row["caption"] for row in eager.caption([frame(255), frame(9, noise=4)], style=style))
    assert "blank" in white and "white" in white and "dark" in dark and "man" not in white + dark


def test_a_real_model_finds_nobody_in_the_dark(model):
    black = [Image.new("RGB", (64, 64))]
    assert model.ask("Is there a person?", black, choices="yes,no").probabilities == {"yes": 0, "no": 1}
    assert model.ask("Who is this?", black).text == "A blank black image."
    assert model.ask("Who is this?", black, max_new_tokens=2).finish_reason == "length"
    fields = model.ask("Look.", black, schema="has_person bool, people_count int").text
    assert json.loads(fields) == {"has_person": False, "people_count": 0}
