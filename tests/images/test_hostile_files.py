"""Files that crash or hang their decoders, through a run and through the server."""

from dataclasses import replace
from pathlib import Path

import pytest

from tests.images.hostile import CRASHING_SVG, HANGING_SVG, endless_pdf
from tests.runs.commands import write_pictures
from tests.runs.conftest import vlm  # noqa: F401
from tests.ui.server.conftest import server  # noqa: F401
from tests.ui.server.serving import RED, error_of, image, picture, text_of
from vlm_pipeline.images import isolation
from vlm_pipeline.runtime import worker

FILES = {"crash.svg": CRASHING_SVG, "hang.svg": HANGING_SVG, "hang.pdf": endless_pdf()}


@pytest.fixture(autouse=True)
def little_time(monkeypatch):
    monkeypatch.setattr(worker, "_slowness", lambda: 1)
    monkeypatch.setattr(isolation, "LIMITS", replace(isolation.LIMITS, seconds=1))


def test_each_costs_one_row(vlm):  # noqa: F811
    write_pictures("in", 2)
    for name, data in FILES.items():
        Path("in", f"00-{name}").write_bytes(data)
    rows = vlm("caption", "in", status=1).rows
    assert sorted(row["path"] for row in rows if "its decoder" in row.get("error", "")) == sorted(
        f"in/00-{name}" for name in FILES
    )
    assert sum("caption" in row for row in rows) == 2


def test_each_costs_one_400(server):  # noqa: F811
    for data in (CRASHING_SVG, HANGING_SVG):
        assert "its decoder" in error_of(server.chat(image(data)), 400)
    assert text_of(server.chat(image(picture(RED)))) == "255,0,0"
