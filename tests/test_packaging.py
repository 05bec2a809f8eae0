import re
import tomllib
from collections import Counter
from pathlib import Path

import pytest

from tests.platforms import PLATFORMS, install

ROOT = Path(__file__).parent.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))


def test_every_subpackage_is_listed_for_the_wheel():
    found = {
        ".".join(path.parent.relative_to(ROOT).parts).removeprefix("vlm_pipeline").strip(".")
        for top in ("vlm_pipeline", "encoders", "samples", "ui")
        for path in (ROOT / top).rglob("*.py")
    }
    assert {f"vlm_pipeline.{name}".strip(".") for name in found} == set(PROJECT["tool"]["setuptools"]["packages"])


def test_no_class_name_is_defined_twice():
    sources = [path for top in ("vlm_pipeline", "encoders", "ui") for path in (ROOT / top).rglob("*.py")]
    names = Counter(name for path in sources for name in re.findall(r"(?m)^class ([A-Z]\w*)", path.read_text("utf-8")))
    assert [name for name, count in names.items() if count > 1] == []


@pytest.mark.full
@pytest.mark.parametrize("platform", PLATFORMS)
def test_every_dependency_has_wheels(platform, tmp_path):
    done = install(platform, tmp_path, flags=["--dry-run"])
    assert done.returncode == 0, done.stderr
