from contextlib import ExitStack, closing

import pytest

from tests.decoders.gguf.processor import OWN_KERNELS
from tests.tiny_gguf import open_engine


@pytest.fixture
def own_home(tmp_path, monkeypatch):
    monkeypatch.setenv("VLM_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture(params=[*OWN_KERNELS, "portable"])
def each_kernels(request, monkeypatch):
    """Runs a test with each of vlm's own kernels that the machine has, and with those for ARM and GPUs."""
    monkeypatch.setenv("VLM_KERNELS", request.param)


@pytest.fixture
def load(own_home):
    """Opens engines that compile into a folder of this test's, and closes them afterwards."""
    with ExitStack() as stack:
        yield lambda path, **options: stack.enter_context(closing(open_engine(path, **options)))
