import pytest

from vlm_pipeline.errors import InputError
from vlm_pipeline.tasks.caption.vocabulary import read_vocabulary


@pytest.mark.parametrize(
    "text",
    [
        "[Animals]\r\n\tdog\r\n\t\t{hound}\r\n\tcat\r\nbus\r\n",
        "Animals|dog\nAnimals > cat\n\n# more\nbus\nbus",
        "Animals\nAnimals/dog\nAnimals/cat\nbus \n",
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_each_way_of_writing_a_hierarchy(tmp_path, text, encoding):
    (path := tmp_path / "words.txt").write_bytes(text.encode(encoding))
    assert read_vocabulary(str(path)) == (("Animals", "dog"), ("Animals", "cat"), ("bus",))


def read(tmp_path, text, name="words.txt"):
    (tmp_path / name).write_text(text, encoding="utf-8")
    return ["|".join(keyword) for keyword in read_vocabulary(str(tmp_path / name))]


@pytest.mark.parametrize(
    "text",
    [
        "cat, dog, red bus",
        "cat,dog,red bus,\n",
        "cat; dog; red bus",
        "cat\tdog\tred bus",
        "cat, dog,\n red bus",
        "cat, dog, and red bus.",
        "Keywords: cat, dog, red bus",
        "Keywords\ncat\ndog\nred bus",
        "cat\n dog\nred bus",
        " cat\ndog\n red  bus",
        "  cat\n  dog\n  red bus",
        "- cat\n- dog\n- red\xa0bus",
        "1. cat\n2. dog\n3) red bus",
        '["cat", "dog", "red bus"]',
        "['cat', 'dog', 'red bus']",
        '[\n  "cat",\n  "dog",\n  "red bus"\n]',
        '"cat",,\n"dog",,\n,,\n"red bus",,',
        "1,cat\n2,dog\n3,red bus",
        'id,Keyword,note\n1,cat,"small, furry"\n2,dog,\n3,red bus,"two\nlines"',
        "sep=;\nMy words;\n;\nkeyword;count\ncat;1,5\ndog;2\nred bus;3\nTotal;6,5",
    ],
)
@pytest.mark.parametrize("name", ["words.txt", "words.csv"])
def test_each_way_of_writing_a_flat_list(tmp_path, text, name):
    assert read(tmp_path, text, name) == ["cat", "dog", "red bus"]


@pytest.mark.parametrize(
    "text",
    [
        "Animals: cat, dog\nTraffic:\nbus",
        "Animals:\n- cat\n- dog\n\nTraffic:\n  - bus",
        "Animals\n\tcat\n\t dog\n Traffic\n\tbus",
        "Animals\n  cat, dog\nTraffic\n  bus",
        "Animals > cat, dog\nTraffic > bus",
        "Animals|cat, Animals|dog, Traffic|bus",
        "Animals,cat\nAnimals,dog\nTraffic,bus",
        "Animals,\n,cat\n,dog\nTraffic,\n,bus",
        "keyword\tcategory\ncat\tAnimals\ndog\tAnimals\nbus\tTraffic",
        'Category,Keywords\nAnimals,"cat, dog"\nTraffic,bus',
    ],
)
def test_each_way_of_writing_categories(tmp_path, text):
    assert read(tmp_path, text) == ["Animals|cat", "Animals|dog", "Traffic|bus"]


def test_what_only_looks_like_a_separator_or_a_header_stays(tmp_path):
    words = ["label", "bat (animal, flying)", "10,000 steps", "Star Wars: Rebels", "4.5 inch", "rock 'n' roll"]
    assert read(tmp_path, "\n".join([*words, '"Washington, D.C."'])) == [*words, "Washington, D.C."]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Wort,Notiz\nKatze,klein\nHund,treu", 'has 2 columns.*Write "keyword"'),
        ("Animals\n cat\n dog", "Line 3 .* single extra space"),
        ("keyword,category", "no keywords"),
        ("category,count\nPets,1\nPets,2", "has 2 columns"),
        ("#cat #dog", "no keywords"),
        ("{\\rtf1\\ansi\ncat\\\ndog}", "rich text"),
        ("cat dog " * 30, "limit of 200 characters"),
        ("a|" * 40, "over 32 levels"),
        (",".join(f"w{number}" for number in range(20_001)), "at most 20,000"),
    ],
    ids=lambda value: value[:20],
)
def test_what_is_unclear_or_too_large_is_refused(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, text, "words.csv")
