from contextlib import ExitStack

import pytest

from tests.scripted import ScriptedProcessor, scripted_pipeline
from tests.ui.server.serving import running
from vlm_pipeline.errors import InputError
from vlm_pipeline.ui.server import models


class TilingViewer(ScriptedProcessor):
    """Refuses a token limit, as SmolVLM does one that is below a whole view."""

    def view(self, rgb, options):
        if options.max_image_tokens:
            raise InputError("An image takes more tokens.")
        return super().view(rgb, options)


@pytest.fixture(scope="session")
def server():
    """Answers with each image's colour, then the prompt's words."""
    pipeline = scripted_pipeline()
    pipeline.vision.processor = TilingViewer()
    with running(pipeline, alias=("llava",)) as served:
        yield served


@pytest.fixture
def serve():
    with ExitStack() as stack:
        yield lambda pipeline=None, **settings: stack.enter_context(
            running(pipeline or scripted_pipeline(), **settings)
        )


@pytest.fixture(autouse=True)
def no_other_models(monkeypatch):
    """A server in this process does not see what earlier tests left in the store."""
    monkeypatch.setattr(models, "stored_names", list)
