import pytest

from vlm_pipeline.errors import InputError
from vlm_pipeline.storage.text import MAX_TEXT_FILE_BYTES, read_text

TEXT = "Décris l'image, 猫 🙂\n  in two lines\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_every_way_of_saving_reads_alike(tmp_path, encoding, mark, newline):
    path = tmp_path / "prompt é.txt"
    path.write_bytes((mark + TEXT.replace("\n", newline)).encode(encoding))
    assert read_text(path) == TEXT


@pytest.mark.parametrize(
    ("data", "named"),
    [
        ("one\ncafé\n".encode("cp1252"), r"line 2\). Save it as UTF-8"),
        (TEXT.encode("utf-16")[:-1], "not Unicode"),
        (b"abc\0\0\0d", "NUL"),
        (b"a" * (MAX_TEXT_FILE_BYTES + 1), "larger than 8 MiB"),
    ],
    ids=["legacy", "cut", "binary", "huge"],
)
def test_what_is_not_text_is_refused(tmp_path, data, named):
    (tmp_path / "file").write_bytes(data)
    with pytest.raises(InputError, match=named):
        read_text(tmp_path / "file")


@pytest.mark.parametrize("name", ["missing.txt", ".", "a\0b", "x" * 5000], ids=lambda name: repr(name[:12]))
def test_an_unreadable_path_is_named(tmp_path, name):
    with pytest.raises(InputError, match="Cannot read"):
        read_text(tmp_path / name)
