import openai
import pytest
from support.serving import serve, tiny, tiny_folder

__all__ = ["tiny", "tiny_folder"]


@pytest.fixture(scope="session")
def server(tiny_folder):
    with serve("-m", tiny_folder, "--name", "tiny", "--threads", 1) as running:
        yield running


@pytest.fixture(scope="session")
def client(server):
    """It checks every response against its own types, which OpenAI generates from the published spec."""
    return openai.OpenAI(base_url=server.url, api_key="unused", max_retries=0, _strict_response_validation=True)
