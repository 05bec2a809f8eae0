import pytest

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
