import shutil

import pytest

from tests.models.families.tiny import tiny_pair


@pytest.fixture(scope="module")
def own_store(tmp_path_factory):
    """A model store that is thrown away, in place of the one that test runs share."""
    home = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLM_HOME", str(home))
        yield home
    shutil.rmtree(home)


@pytest.fixture(scope="session")
def pair(tmp_path_factory):
    return tiny_pair(tmp_path_factory.mktemp("pair"))
