import shutil

import pytest
from support.tiny import write_tiny


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("llama"), "llama")


@pytest.fixture
def llama(tiny_llama, tmp_path):
    """A copy that a test may damage."""
    return shutil.copytree(tiny_llama, tmp_path / "llama")
