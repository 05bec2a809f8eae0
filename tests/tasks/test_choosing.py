"""The model is told its choices, and the caller sees only their own."""

import numpy as np
import pytest

import vlm_pipeline as vp
from tests.scripted import scripted_pipeline, texts_in

PICTURE = np.zeros((8, 8, 3), np.uint8)


def asked(question, choices, images=(PICTURE,), context_length=512):
    pipeline = scripted_pipeline(lambda _, options: [options.choices[0]])
    pipeline.decoder.context_length = context_length
    answer = vp.Model(pipeline).ask(question, list(images), choices=choices, detail="low")
    assert answer.text == choices[0] and list(answer.probabilities) == list(choices[:2])
    ((prompt, _),) = pipeline.decoder.requests
    return texts_in(prompt)[-1]


@pytest.mark.parametrize(
    ("question", "choices", "prompt"),
    [
        ("Anyone?", ["No", "Yes"], "In this image: Anyone?\nAnswer yes or no."),
        ("Anyone? Say yes or no.", ["yes", "no"], "In this image: Anyone? Say yes or no."),
        ("It rains.", ["true", "false"], "In this image: It rains.\nAnswer true or false."),
        ("Who?", ["cat", "c++"], "Who?\nChoices:\nA. cat\nB. c++\nAnswer with the letter."),
        ("How many?", list("012"), "How many?\nOptions: 0, 1, 2.\nGive a very brief answer."),
        ("Grade?", list("abcdef"), "Grade?\nOptions: a, b, c, d, e, f.\nGive a very brief answer."),
        ("A Cat or a dog?", ["cat", "dog"], "A Cat or a dog?"),
        ("Who? A. cat B. dog", ["A", "B"], "Who? A. cat B. dog"),
        ("Which year?", [str(year) for year in range(1900, 2000)], "Which year?"),
    ],
)
def test_a_question_gains_its_choices(question, choices, prompt):
    assert asked(question, choices) == prompt


def test_a_question_without_an_image_or_without_room_stays_as_it_is():
    assert asked("Who?", ["cat", "dog"], images=()) == asked("Who?", ["cat", "dog"], context_length=8) == "Who?"


def test_a_question_in_a_conversation_points_to_the_latest_picture_alone():
    pipeline = scripted_pipeline(lambda _, options: [options.choices[0]])
    conversation = vp.Model(pipeline).chat()
    for images in ([PICTURE], [PICTURE], []):
        conversation.ask("Anyone?", images, choices="yes,no", detail="low")
        assert texts_in(pipeline.decoder.requests[-1][0])[-1] == "In this image: Anyone?\nAnswer yes or no."


def test_a_real_model_chooses_what_is_there(model, samples):
    def ask(question, choices, **options):
        return model.ask(question, [samples / "coffee.png"], choices=choices, detail="low", **options)

    assert [ask(f"Is there a {thing}?", "yes,no").text for thing in ("person", "spoon")] == ["no", "yes"]
    answer = ask("What is this?", "a bicycle,a drink,a horse", logprobs=3, max_new_tokens=1)
    assert answer.text == answer.logprobs[0].token == answer.logprobs[0].top[0].token == "a drink"
    assert answer.confidence == answer.probabilities["a drink"] > 0.5
