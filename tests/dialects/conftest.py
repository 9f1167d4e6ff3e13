import pytest

from tests.support.sdks import ollama_client, openai_client


@pytest.fixture(scope="session")
def openai_sdk(scripted):
    with openai_client(scripted, scripted.token()) as client:
        yield client


@pytest.fixture(scope="session")
def ollama_sdk(scripted):
    with ollama_client(scripted, scripted.token()) as client:
        yield client
