import logging

import pytest

from tests.scripted import scripted_pipeline
from tests.ui.server.serving import wait_until
from vlm_pipeline.errors import VlmError
from vlm_pipeline.ui.server.logs import EscapingFormatter

HOSTILE = "\x1b[2J\nFAKE\r\x9b\u2028\u202e"


@pytest.fixture
def lines(caplog):
    caplog.set_level(logging.INFO, "vlm.server")
    caplog.handler.setFormatter(EscapingFormatter("> %(message)s"))

    def lines():
        wait_until(lambda: " s. " in caplog.text)
        assert caplog.text.replace("\n", "").isprintable() and "FAKE" in caplog.text
        return caplog.text.splitlines()

    return lines


@pytest.mark.parametrize("fields", [{HOSTILE: 1}, {f"{HOSTILE}.n": 2}, {"sampling": HOSTILE * 1000}])
def test_a_requests_text_is_escaped_on_one_short_line(server, lines, fields):
    server.chat("hi", **fields)
    (line,) = lines()
    assert r"\x1b[2J\nFAKE" in line and len(line) < 5000


@pytest.mark.parametrize("kind", [VlmError, RuntimeError])
def test_a_failure_forges_no_line(serve, lines, kind):
    def fail(*_):
        raise kind(HOSTILE)

    assert serve(scripted_pipeline(fail)).chat("hi").status_code == 500
    assert all(line.startswith(("> ", "    ")) for line in lines())
