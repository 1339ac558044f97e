import pytest
from support.serving import tiny_chat_model

import nextoken


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    return tiny_chat_model(tmp_path_factory.getbasetemp())


@pytest.fixture(scope="session")
def tiny(tiny_folder):
    """Its weights are random, so any shape in a reply is the grammar's doing."""
    return nextoken.load(tiny_folder)
