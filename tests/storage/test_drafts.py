import os
import subprocess
import sys

from vlm_pipeline.storage.atomic import replacing

KILLED_WHILE_WRITING = """
import os, pathlib, sys
from vlm_pipeline.storage.atomic import replacing
with replacing(pathlib.Path(sys.argv[1])):
    os._exit(0)
"""


def test_two_writers_of_one_file_do_not_mix(tmp_path):
    with replacing(tmp_path / "a") as first:
        first.write(b"the first")
        with replacing(tmp_path / "a") as second:
            second.write(b"the second, which is longer")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"the first"]


def test_only_abandoned_drafts_are_cleared_away(tmp_path):
    elsewhere, old = (tmp_path / f".vlm-00000000-1-{digit * 16}.part" for digit in "01")
    elsewhere.touch()
    subprocess.run([sys.executable, "-c", KILLED_WHILE_WRITING, tmp_path / "a"], check=True)
    old.touch()
    os.utime(old, (1, 1))
    assert len(list(tmp_path.iterdir())) == 3
    with replacing(tmp_path / "b"):
        pass
    assert set(tmp_path.iterdir()) == {elsewhere, tmp_path / "b"}
