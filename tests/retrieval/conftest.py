import pytest
from support.encoders import decoder_folder, embedder_folder, reranker_folder

import nextoken

__all__ = ["decoder_folder", "embedder_folder", "reranker_folder"]


@pytest.fixture(scope="session")
def embedder(embedder_folder):
    return nextoken.load(embedder_folder)


@pytest.fixture(scope="session")
def reranker(reranker_folder):
    return nextoken.load(reranker_folder)
