import pytest

from tests.decoders.rkllm.stand_in import StandIn


@pytest.fixture
def stand_in(request, tmp_path, monkeypatch):
    """The newest layout, unless a test parametrises this fixture with a release."""
    return StandIn(getattr(request, "param", "1.3.1"), tmp_path, monkeypatch)
