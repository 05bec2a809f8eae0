"""Captions keep to what is there: no doubted thing, made-up quotation, loop or forced opening."""

import math
import re
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageFont

import vlm_pipeline as vp
from tests.scripted import ScriptedDecoder, scripted_pipeline, texts_in
from vlm_pipeline.answers import Answer, Chunk, TokenLogprob
from vlm_pipeline.images.boxes import Box
from vlm_pipeline.options.generation import GenerationOptions
from vlm_pipeline.pool import Models
from vlm_pipeline.tasks.caption.claims import Draft, is_named, statement_in, subjects_in, things_in
from vlm_pipeline.tasks.caption.lettering import signs_sentence, with_true_quotations
from vlm_pipeline.tasks.caption.sentences import is_looping, within_words
from vlm_pipeline.tasks.caption.styles import STYLES
from vlm_pipeline.text_layer.layer import Levelling, Line, TextLayer, Word

PHOTO = np.full((48, 64, 3), (30, 60, 200), np.uint8)
LOOP = "A desk with " + "a cup, " * 25


def tokens_of(reply):
    """A word such as "kite~" is unlikely."""
    words = [(word.replace("~", ""), 0.1 if "~" in word else 0.9) for word in re.findall(r" ?[\w~]+|.", reply)]
    return [TokenLogprob(word, math.log(chance), tuple(word.encode())) for word, chance in words]


def draft(reply, finish_reason="stop"):
    answer = Answer(text="", finish_reason=finish_reason, prompt_tokens=0, completion_tokens=0)
    return Draft.of(replace(answer, logprobs=tokens_of(reply)))


class Replying(ScriptedDecoder):
    """Gives the reply whose key ends the answer's start, or else is in the question. A number is a yes.

    Of several replies it gives the first that the pattern allows.
    """

    def _run(self, prompt, options, cancel, length):
        self.requests.append((prompt, options))
        keys = [key for key in self.script if key and options.answer_start.endswith(key)]
        keys += [key for key in self.script if key in texts_in(prompt)[-1]]
        reply = self.script[keys[0]] if keys else ""
        answer = Answer(text="", finish_reason="stop", prompt_tokens=length, completion_tokens=5)
        if isinstance(reply, float):
            yield Chunk("", replace(answer, text="yes", probabilities={"yes": reply, "no": 1 - reply}))
            return
        if isinstance(reply, list):
            reply = next((each for each in reply if re.fullmatch(options.regex, each)), "")
        text = (options.answer_start + reply.replace("~", "")).strip()
        yield Chunk("", replace(answer, text=text, logprobs=tokens_of(reply)))


def caption(replies, picture=PHOTO, **options):
    pipeline = scripted_pipeline()
    pipeline.decoder = Replying(replies)
    pipeline.vision.processor.prefers_questions = True
    (row,) = vp.Model(pipeline).caption([picture], **options)
    return row.get("caption") or f"error: {row['error']}"


BEACH = {
    "one short sentence": 'A man and a dog near a sign that says "Beware".',
    ". The": [" man is wearing a blue jacket and red~ boots.", " dog is brown~.", " boat is white."],
    ". There": " is a boat~ on the sand, and a bench.",
    ". In the background": ", there are cars on~ a road and a dog.",
    "Other objects include": " a person, a kite, a fork, and trees in the background.",
    "a boat in": 0.95,
    "a bench in": 0.8,
    "cars in": 0.95,
    "a kite in": 0.95,
    "a fork in": 0.1,
    "trees in": 0.99,
}


def test_a_detailed_caption_has_only_what_the_model_is_sure_of():
    assert caption(BEACH, style="detailed") == (
        "A man and a dog near a sign. The man is wearing a blue jacket. There is a boat on the sand. "
        "A kite is also visible. In the background are cars and trees."
    )


def test_a_brief_caption_gains_sure_statements_and_no_padding():
    assert caption(BEACH | {"cars in": 0.0, "trees in": 0.0, "a kite in": 0.0}, style="detailed") == (
        "A man and a dog near a sign. The man is wearing a blue jacket. There is a boat on the sand. The boat is white."
    )
    assert caption({"one short sentence": "A dog."}, style="detailed") == "A dog."


def test_a_picture_without_colours_is_called_black_and_white():
    grey = np.repeat(PHOTO[..., 1:2], 3, axis=2)
    assert caption({"one short": "A dog."}, grey, style="detailed") == "A dog. The picture is in black and white."


@pytest.mark.parametrize("limit", [1, 5, 8, 14, 20, 27])
def test_max_words_leaves_whole_sentences(limit):
    text = caption(BEACH, style="detailed", max_words=limit)
    assert limit - 7 <= len(text.split()) <= limit
    assert text.startswith("A") and (limit == 1 or text.endswith("."))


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
    ("said", "things"),
    [
        (" are scissors, a comb~, and a bottle of water.", ["scissors", "a comb", "a bottle of water"]),
        (", there is a large, black and white cat on a mat~.", ["a large, black and white cat"]),
        (" are also several cars parked behind the truck.", ["several cars parked behind the truck"]),
        (" is a dog sitting next~ to a door and a café.", ["a dog", "a café"]),
        (' is a sign that says "Exit, stairs".', ["a sign"]),
        (" are no people visible in the image.", []),
        (" are several other objects.", []),
        (" are a few people walking.", ["a few people"]),
        (" is fog, wet road.", ["fog"]),
        (" a yellow and gold~ pagoda.", ["a yellow and gold pagoda"]),
        (" is a building with yellow and gold~ spires.", ["a building"]),
        (" is a tall building on a hill~.", ["a tall building"]),
    ],
)
def test_a_list_is_divided_into_things(said, things):
    assert [thing.phrase for thing in things_in(draft(said))] == things


@pytest.mark.parametrize(
    ("said", "kept"),
    [
        (" panda is black and white with a round~ face.", "The panda is black and white."),
        (" man is wearing a cap, black pants, and red~ boots.", "The man is wearing a cap and black pants."),
        (" sign is red with white~ lettering.", "The sign is red."),
        (" table is covered with a lace~ cloth.", ""),
        (" light is green and indicating that cars~ go.", "The light is green."),
        (" zebra is black and white~.", ""),
        (" door is closed.", "The door is closed."),
        (" bowl is on~ the floor.", "The bowl is on the floor."),
        (" lamp has a large, black~ shade.", ""),
        (" cat has a black and white~ face.", ""),
        (" bed is in the center of the image.", ""),
        (" dog is white, possibly a poodle.", "The dog is white."),
        (' ship has the letters "F" and "S".', ""),
    ],
)
def test_a_statement_ends_before_its_first_doubt(said, kept):
    assert statement_in(draft(said))[1] == kept


def test_what_the_token_limit_cut_is_left_out():
    assert [thing.name for thing in things_in(draft(" is a rug and a teddy", "length"))] == ["a rug"]
    assert statement_in(draft(" sky is blue with a few", "length"))[1] == "The sky is blue."


def test_a_qualifier_names_no_thing():
    assert [is_named(noun, "Two women hold dog food near a bus.") for noun in ("dog", "buses", "person")] == [0, 1, 1]
    assert subjects_in('A red and white stop sign says "go".')[0][:2] == ["white stop", "white stop sign"]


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


def test_a_real_detailed_caption_is_one_line_about_its_picture(model, samples):
    (row,) = model.caption([samples / "coffee.png"], style="detailed", detail="low")
    assert 25 <= len(row["caption"].split()) <= 100 and "\n" not in row["caption"]
    assert "coffee" in row["caption"] and not re.search(r"\b(person|laptop|image)\b", row["caption"])
