from benchmarks.load import STORY, WORDS, Result


def is_right(word, text):
    return Result(word, text, 0, 0, 0).is_right


def test_the_load_benchmark_allows_rewording_but_catches_a_swap():
    assert all(is_right(word, STORY.format(word)) for word in WORDS)
    assert is_right("tiger", "Tigers sang.")
    assert not is_right("tiger", "")
    assert not is_right("tiger", STORY.format("queen"))
    assert not is_right("tiger", STORY.format("tiger")[:200] + STORY.format("queen")[200:])
