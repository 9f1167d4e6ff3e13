"""Local models, each run by llama.cpp in a worker process."""

from appliance.backends.llama.backend import LlamaBackend

__all__ = ["LlamaBackend"]
