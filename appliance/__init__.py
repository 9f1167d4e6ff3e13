"""A sealed box that serves language models over LMSP and the OpenAI and Ollama APIs."""

__version__ = "0.1.0"
