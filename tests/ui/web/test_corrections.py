from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import pytest
from referencing.exceptions import Unresolvable

from vlm_pipeline.ui.web.tabs.extract import typed_value


def corrected(total, text):
    schema = {"$defs": {"money": {"type": "number"}}, "properties": {"total": total}}
    return typed_value(schema, "total", text)


def test_a_correction_follows_the_schemas_own_definitions():
    assert corrected({"$ref": "#/$defs/money"}, "12.5") == 12.5


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_checking_a_correction_downloads_nothing():
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_error(404)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            with pytest.raises(Unresolvable):
                corrected({"$ref": f"http://127.0.0.1:{server.server_port}/money"}, "12.5")
        finally:
            server.shutdown()
            assert not asked
