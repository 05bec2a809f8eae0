"""From the recogniser's probabilities to text, and from lines to a verdict on their script. No weights are needed."""

import re
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from vlm_pipeline.ocr.geometry import Ribbon
from vlm_pipeline.ocr.lines import Attempt
from vlm_pipeline.ocr.recognition import Recogniser, Recognition, Slot
from vlm_pipeline.ocr.scripts import judge
from vlm_pipeline.ocr.spelling import Speller

CHARACTERS = "ab12.'’"


def decode(*frames):
    """Each frame gives some characters' probabilities. The rest goes to the blank."""
    rows = np.array([[1 - sum(frame.values()), *(frame.get(each, 0) for each in CHARACTERS + " ")] for frame in frames])
    session = SimpleNamespace(
        get_inputs=lambda: [SimpleNamespace(name="x", shape=[1, 3, 48, None])], run=lambda *_: [rows[None]]
    )
    return Recogniser(session, CHARACTERS).read(np.zeros((48, 8 * len(frames), 3), np.uint8))


def test_repeated_frames_are_one_letter_unless_a_blank_parts_them():
    found = decode({"a": 0.6}, {"a": 0.9}, {}, {"a": 0.7}, {"b": 1})
    assert found.text == "aab"
    assert [each.probability for each in found.characters] == [0.9, 0.7, 1]
    assert [each.place for each in found.characters] == pytest.approx([0.2, 0.7, 0.9])


@pytest.mark.parametrize(
    ("between", "expected"),
    [
        ([{" ": 0.1}], "12"),
        ([{" ": 0.1}] * 2, "1 2"),
        ([{" ": 0.9}, {}, {" ": 0.9}], "1 2"),
    ],
)
def test_a_faint_space_is_kept(between, expected):
    assert decode({"1": 1}, *between, {"2": 1}).text == expected


def test_letters_that_stand_far_apart_get_a_space():
    assert decode(*[{"a": 1}, {"b": 1}] * 2, *[{}] * 4, {"1": 1}).text == "abab 1"


def test_hesitating_between_two_apostrophes_is_no_doubt_but_between_two_letters_it_is():
    found = decode({"'": 0.5, "’": 0.45}, {"a": 0.5, "b": 0.45})
    assert [each.probability for each in found.characters] == pytest.approx([0.95, 0.5])


def hesitant(text):
    """In brackets stand the recogniser's first choice, its second and that one's percentage. `_` is no character."""
    slots = []
    for first, second, percent, sure in re.findall(r"\[(.)(.)(\d+)]|(.)", text):
        choices = {sure: 1} if sure else {first: 1 - int(percent) / 100, second: int(percent) / 100}
        choices = {character.strip("_"): each for character, each in choices.items()}
        slots.append(Slot(next(iter(choices)), choices, len(slots) / len(text)))
    return Recognition(slots)


@pytest.mark.parametrize(
    ("seen", "expected"),
    [
        ("Your invo[li20]ce", "Your invoice[?]"),
        ("the descript[ _40]ions", "the descriptions"),
        ("TAX[_ 12]INVOICE", "TAX INVOICE"),
        ("your num[m_15]ber", "your number[?]"),
        ("le jou[rn30]nal est dans une bo[oî9]te", "le journal[?] est dans une boîte[?]"),
        ("Zorvex and Zorv[oe30]x", "Zorvex and Zorvex[?]"),
        ("RM4.00 RM[O02].23", "RM4.00 RM0.23[?]"),
        ("Total 31[ .10]80", "Total 31.80[?]"),
        ("INV[0O40]ICE Tota[1l30]", "INVOICE[?] Total[?]"),
        # All of these stay as they were seen.
        ("Your invo[li0]ce", "Your involce"),
        ("Box QO.12 holds 10l", "Box QO.12 holds 10l"),
        ("Cola 1.5l, Milch 0,5[l15]", "Cola 1.5l, Milch 0,5l"),
        ("ISO9001 covers Fe2O3", "ISO9001 covers Fe2O3"),
        ("TAX1 in mode[1l5], SK[1I40] and [O040]2", "TAX1 in mode1, SK1[?] and O2[?]"),
        ("Parts F[1I5]T, B[0O5]X and [CG40]AME12", "Parts F1T, B0X and CAME12[?]"),
        ("PG-47BK[ _35]E400, H2[O020]", "PG-47BK E400, H2O"),
        ("Iong and Mc[Il20]lroy", "Iong and McIlroy"),
        ("Flat 5[B830]", "Flat 5B[?]"),
        ("Lasts 1[h_30]31", "Lasts 1h31[?]"),
        ("Mr War[_ 2]dwell", "Mr Wardwell"),
        ("Block B1, part WTUE1A, 1 of 10", "Block B1, part WTUE1A, 1 of 10"),
        ("Call 7832[ _40]6929 at 1[_140]2", "Call 7832 6929 at 12"),
        ("Dziękujemy wszystkim bardzo serdecznie, pan[ae15]l", "Dziękujemy wszystkim bardzo serdecznie, panal"),
    ],
)
def test_words_decide_where_the_recogniser_hesitates_and_a_changed_letter_is_doubtful(seen, expected):
    line = hesitant(seen)
    words = replace(attempt(""), recognition=Speller([line]).corrected(line)).line().words
    assert " ".join(word.text + "[?]" * (word.confidence < 0.8) for word in words) == expected


@pytest.mark.parametrize(
    ("others", "seen", "expected"),
    [
        ("2.40 4.80 0.66 11.60", "RM 10 94", "RM 10.94"),
        ("2,40 4,80 0,66 11,60", "170, 00 A", "170,00 A"),
        ("2.40 4.80 0.66 11.60", "Tel 03 5567 12", "Tel 03 5567 12"),
        ("2.40 4.80 0.66 11.60", "223 ___25", "223 25"),
        *[("2.40 4.80 0.66 11.60", line, line) for line in ("Qty 2 12", "MAY 12 25", "2 16 oz")],
        ("Version 2.40", "10 94", "10 94"),
    ],
)
def test_an_amount_among_many_gets_its_faded_point_back(others, seen, expected):
    found = Speller([hesitant(others)]).corrected(hesitant(seen))
    assert (found.text, any(slot.is_changed for slot in found.slots)) == (expected, seen.replace("_", "") != expected)


def attempt(text, confidence=0.99, skipped=()):
    recognition = Recognition([Slot(each, {each: confidence}, at / len(text)) for at, each in enumerate(text)])
    return Attempt(Ribbon(np.array([(0.0, 10), (200, 10)]), 20), recognition, 1, skipped)


@pytest.mark.parametrize(
    "foreign",
    [
        attempt("", skipped=((0, 1),)),
        attempt("AnTaa sn", 0.4),
        attempt("Hp đng có hiu lc đưc"),
        attempt("συμλαι ισχει"),
    ],
    ids=["Russian", "Thai", "Vietnamese", "Greek"],
)
def test_what_other_scripts_turn_into_is_not_given_as_text(foreign):
    verdict = judge([foreign, foreign, attempt("1500"), attempt("ann", 0.75)])
    kept = [line.recognition.text for line in verdict.lines]
    assert (verdict.unknown_script, kept, len(verdict.unread)) == (True, ["1500"], 3)


def test_one_foreign_name_and_one_smudge_leave_the_page_known():
    verdict = judge([attempt("Dear Hương"), attempt("paid", skipped=((0.5, 1),)), *[attempt("ok", 0.75)] * 4])
    assert (verdict.unknown_script, len(verdict.lines)) == (False, 6)
    assert verdict.unread == (((100, 0), (200, 0), (200, 20), (100, 20)),)
