import pytest


@pytest.fixture
def uploads(tmp_path, monkeypatch):
    """Gradio's upload folder."""
    monkeypatch.setenv("GRADIO_TEMP_DIR", str(tmp_path))
    return tmp_path
