from tests.ui.server.stories import STORY, WORDS, is_about


def test_the_load_benchmark_allows_rewording_but_catches_a_swap():
    assert all(is_about(word, STORY.format(word)) for word in WORDS)
    assert is_about("tiger", "Tigers sang.")
    assert not is_about("tiger", "")
    assert not is_about("tiger", STORY.format("queen"))
    assert not is_about("tiger", STORY.format("tiger")[:200] + STORY.format("queen")[200:])
