import random

import pytest

from vlm_pipeline.decoders import detokenizer as limits
from vlm_pipeline.decoders.detokenizer import LoopDetector, TextStream


def in_pieces(data, rng):
    at = 0
    while at < len(data):
        size = rng.randint(1, 5)
        yield data[at : at + size]
        at += size


def test_text_does_not_depend_on_where_pieces_are_cut():
    rng = random.Random(0)

    def word(longest):
        return "".join(rng.choices("ab é猫🙂\n", k=rng.randint(1, longest)))

    for _ in range(2000):
        text, stops, strip = word(25), [word(3) for _ in range(rng.randint(0, 3))], rng.random() < 0.5
        stream = TextStream(stops, strip)
        shown = "".join(map(stream.push, in_pieces(text.encode(), rng))) + stream.flush()

        expected, stopped = text.lstrip() if strip else text, False
        for end in range(len(expected) + 1):
            if found := [stop for stop in stops if expected[:end].endswith(stop)]:
                expected, stopped = expected[: end - max(map(len, found))], True
                break
        assert (shown, stream.stopped) == (expected, stopped)


def test_only_a_possible_stop_string_is_held_back():
    stream = TextStream(["END"], strip_leading=False)
    assert [stream.push(b" the E"), stream.push(b"N"), stream.push(b"VY E")] == [" the ", "", "ENVY "]
    assert stream.flush() == "E"


def test_broken_characters_are_replaced():
    stream = TextStream([], strip_leading=True)
    assert [stream.push(b"a\xffb\xe7\x8c"), stream.flush()] == ["a\ufffdb", "\ufffd"]


def loops(text):
    return any(map(LoopDetector().push, in_pieces(text.encode(), random.Random(1))))


@pytest.mark.parametrize(
    "text",
    [
        "It is a cat. " + "The cat is on the mat. " * 15,
        "There are 2 cats, and they sleep.\n" * 10,
        "very " * 60,
        "a, b, " * 60,
        "猫がいます。" * 20,
        ("A long passage comes back. " + " ".join(f"word{n}" for n in range(60)) + ". ") * 5,
        "| tea | 2.50 |\n" * 90,
        "0, " * 400,
        "\n" * 1100,
    ],
    ids=lambda text: text[:12],
)
def test_loops_are_caught(text):
    assert loops(text)


@pytest.mark.parametrize(
    "text",
    [
        "| Item | Price |\n|---|---|\n" + "| Espresso, double | 2.50 |\n" * 40,
        "1 x Sparkling water 0.5 l      1.20\n" * 40,
        "Tea,green,hot\n" * 40,
        "<tr><td>n/a</td><td>n/a</td></tr>" * 40,
        '{"item": "tea", "price": 2}, ' * 40,
        "Coffee\n" * 30,
        "-" * 500,
        "[" + "0, " * 300 + "0]",
        "".join(f"{n}. The box is on the shelf.\n" for n in range(200)),
        "Row, row, row your boat, gently down the stream, merrily, merrily, life is but a dream. " * 3,
    ],
    ids=lambda text: text[:12],
)
def test_honest_repetition_survives(text):
    assert not loops(text)


def test_the_stated_limits_are_exact():
    def first_alarm(unit):
        detector = LoopDetector()
        return next((n for n, byte in enumerate(unit * 300, 1) if detector.push(bytes([byte]))), None)

    def passage(size):
        return bytes(random.Random(size).choices(b"abcdefgh ", k=size))

    assert first_alarm(b"again ") == limits.PHRASE_BYTES
    assert first_alarm(passage(100)) == 100 * limits.PHRASE_REPEATS
    assert first_alarm(b"0.0, ") == limits.ROW_BYTES
    assert first_alarm(b"|" + passage(29)) == 30 * limits.ROW_REPEATS
    assert loops(passage(limits.MAX_UNIT_BYTES).decode() * 5)
    assert not loops(passage(limits.MAX_UNIT_BYTES + 1).decode() * 5)
