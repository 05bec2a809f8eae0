"""Captions keep to what is there: no doubted thing, made-up quotation, loop or forced opening."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageFont

import vlm_pipeline as vp
from tests.scripted import scripted_pipeline
from tests.tasks.caption.replies import PHOTO, caption
from vlm_pipeline.images.boxes import Box
from vlm_pipeline.options.generation import GenerationOptions
from vlm_pipeline.pool import Models
from vlm_pipeline.tasks.caption.lettering import signs_sentence, with_true_quotations
from vlm_pipeline.tasks.caption.sentences import is_looping, within_words
from vlm_pipeline.tasks.caption.styles import STYLES
from vlm_pipeline.text_layer.layer import Levelling, Line, TextLayer, Word

LOOP = "A desk with " + "a cup, " * 25


def test_max_words_applies_to_every_kind_of_caption():
    replies = {"keywords": " red bus, street, old tree", "": "A bus on a street. It is red."}
    assert caption(replies, max_words=4) == "A bus."
    assert caption(replies, max_words=4, style="tags") == "red bus, street"
    assert caption(replies, max_words=6, prompt="Well?") == "A bus on a street."
    with pytest.raises(vp.InputError, match="max_words"):
        caption(replies, max_words=4, choices="a,b")


def test_a_larger_models_description_is_one_line_within_the_limit():
    said = [
        "The image shows a hall.\n\n**Objects:**\n",
        *(f"- Door {word * 3} is shut.\n" for word in "abcdefghij" * 9),
    ]
    said += [f"Lamp {number} is lit. " for number in range(100, 140)]
    (row,) = vp.Model(scripted_pipeline(lambda *_: said)).caption([PHOTO], style="detailed")
    assert re.fullmatch(r"A hall\. Door aaa is shut\. [^\n*]* is lit\.", row["caption"])
    assert 96 < len(row["caption"].split()) <= 100


@given(
    st.lists(st.sampled_from(["A", "cat", "on", "and", "mat.", "red,", '"Hi', "3.5"]), min_size=1), st.integers(1, 9)
)
@settings(max_examples=40)
def test_any_text_is_brought_within_the_limit(words, limit):
    assert 1 <= len(within_words(" ".join(words), limit).split()) <= limit


@pytest.mark.parametrize("style", ["short", "alt-text", "detailed"])
@pytest.mark.parametrize("bad", [LOOP, "Unanswerable.", "A cup, a pen, a cup, a book, a cup, a lamp, a cup.", "No."])
def test_a_loop_or_an_evasion_is_tried_again_and_then_an_error(style, bad):
    assert caption({"Provide": "A desk.", "sentence": bad}, style=style).startswith("A desk.")
    assert caption({"": bad}, style=style).startswith("error: The model gave a loop")


def test_tags_and_own_prompts_hold_no_loop_or_evasion():
    assert caption({"keywords": " unanswerable", "": "A red bus on a street."}, style="tags") == "red bus, street"
    assert caption({"": "unanswerable"}, style="tags").startswith("error")
    assert caption({"": "unanswerable"}, prompt="Who?").startswith("error")
    assert caption({"": "No."}, prompt="Is it?") == "No."
    pipeline = scripted_pipeline(lambda _, options: ["A desk." if options.repeat_penalty > 1 else LOOP])
    assert next(vp.Model(pipeline).caption([PHOTO], prompt="Well?"))["caption"] == "A desk."


@pytest.mark.parametrize(
    "said", ["A bar graph shows the number of apples sold.", "A man with a name tag.", "A desk has a number of books."]
)
def test_prose_about_numbers_and_names_is_no_quotation(said):
    assert caption({"one short sentence": said}) == said


@pytest.mark.parametrize(
    "said",
    [
        *("A girl sits and reads a book in the park.", "A woman who reads, sitting on a bench."),
        *("A man saying goodbye to his family.", "A bar chart with labeled axes.", "A labeled X-ray of a hand."),
        *("A small fruit called a kumquat.", "A chart shows the numbers for each month."),
        *("A keyboard with the letters worn off.", 'A 27" monitor and a 13" laptop.', "Fish 'n' chips on a plate."),
        "A picture of a cat hangs on the wall.",
    ],
)
def test_ordinary_sentences_stay_whole(said):
    assert caption({"one short sentence": said}) == said


def test_words_about_the_provided_image_are_left_out():
    assert caption({"one short sentence": "The provided image is a receipt."}) == "A receipt."


def test_a_table_with_equal_cells_is_no_loop():
    table = "| Mon | Tue |" + "\n| yes | yes |" * 6
    assert caption({"": table}, prompt="Copy the table.").count("yes") == 12


def test_ordinary_repetition_is_no_loop():
    assert not is_looping("A red bus, a red car and a red van, side by side on a very, very wet road.", 2)


@pytest.mark.parametrize(
    ("said", "kept"),
    [
        ('A sign that says "Main Stret" on a pole.', 'A sign that says "MAIN STREET" on a pole.'),
        ("A sign that says Main Street.", 'A sign that says "MAIN STREET".'),
        ('A sign that says "No Parking." A car.', "A sign. A car."),
        ('A kitchen with a sign that says "Dirt" on it.', "A kitchen with a sign."),
        ("A ship with the letters F.I.C. on the side is docked.", "A ship is docked."),
        ('Men eat bananas, one of them has the letter "F" on his shirt.', "Men eat bananas."),
        ('A bus near a "Welcome" banner.', "A bus near a banner."),
        ('A sign that says "Blurred".', "A sign."),
        ('The sign reads "Exit".', ""),
        ("A jersey with the number 23 on it.", "A jersey."),
        ("A mug with the name john on it.", "A mug."),
        ("A jar labeled Honey.", "A jar."),
        ("A sign that says STOP, LOOK AND LISTEN.", "A sign."),
        ("A sign saying keep out.", "A sign."),
        ("A woman reads a book.", "A woman reads a book."),
        ("A boy's dog and the girls' cat.", "A boy's dog and the girls' cat."),
    ],
)
def test_quotations_come_from_the_print_or_are_left_out(said, kept):
    box = Box(0, 0, 9, 9)
    words = Word("MAIN", box), Word("STREET", box), Word("Blurred", box, confidence=0.5)
    assert with_true_quotations(said, TextLayer(Levelling(box), (Line(words),))) == kept


@pytest.mark.parametrize(("confidence", "sentence"), [(1, 'The visible text includes "NO PARKING".'), (0.5, "")])
def test_a_sign_is_quoted_whole_or_not_at_all(confidence, sentence):
    words = Word("NO", Box(20, 0, 40, 10), confidence, size=10), Word("PARKING", Box(0, 12, 60, 22), size=10)
    layer = TextLayer(Levelling(Box(0, 0, 99, 99)), tuple(Line((word,)) for word in words))
    assert signs_sentence(layer, "A sign.") == sentence
    if sentence:
        assert with_true_quotations('A sign that says "Parking".', layer) == 'A sign that says "NO PARKING".'


def test_a_photo_without_print_does_not_load_the_reader(monkeypatch, samples):
    monkeypatch.setattr(Models, "text_reader", property(lambda _: pytest.fail("The reader was loaded.")))
    for style in STYLES:
        assert "cat" in caption({"": "A cat."}, samples / "chelsea.png", style=style)


def test_alt_text_of_a_document_gives_its_kind_and_heading(text_reader):
    page = Image.new("RGB", (520, 300), "white")
    draw = ImageDraw.Draw(page)
    draw.text((20, 10), "Sign in", "black", ImageFont.load_default(15))
    draw.text((20, 45), "Garden Club News", "black", ImageFont.load_default(36))
    for row, line in enumerate(["The roses are in bloom again", "We meet on Monday at noon", "Bring your own tools"]):
        draw.text((20, 130 + 45 * row), line, "black", ImageFont.load_default(18))
    replies = {"Is this a photo": "document", "": 'A page that says "Gordon".'}
    assert caption(replies, page, style="alt-text") == 'A screenshot with the heading "Garden Club News".'
    assert '"We meet on Monday at noon"' in caption(replies, page, style="detailed")
    draw.text((400, 10), "Invoice", "black", ImageFont.load_default(18))
    replies["Is this a photo"] = "receipt"
    assert caption(replies, page, style="alt-text").startswith("An invoice with the heading")


@pytest.mark.parametrize("opening", ["Man", "Snow", "The beach", "A", "Ice", "Wet", "Item", "Insects", "Indian food"])
def test_a_caption_may_begin_with_any_word_but_filler(model, opening):
    from vlm_pipeline.decoders.gguf.sampling.grammar import regex_constraint

    def is_allowed(text):
        tokenizer = model.pipeline.decoder.tokenizer
        tokens = tokenizer.encode_exactly(text)
        constraint = regex_constraint(tokenizer, STYLES["short"].steered(GenerationOptions()).regex, leading_space=True)
        return constraint._matcher.validate_tokens(tokens) == len(tokens)

    assert is_allowed(f"{opening} is here.")
    filler = "In this image", "Inthis image", "In-front of", "The image shows", "There’s", "We can see", "unanswerable"
    assert not any(map(is_allowed, filler))
