"""What the gateway asks of the converting worker. Nothing heavy is imported."""

from appliance.engine.messages import Message


class Convert(Message):
    """Answered by `Converting`s, and last by `Converted`."""

    folder: str
    target: str
    name: str
    architecture: str
    quantization: str


class Converting(Message):
    completed: int
    total: int


class Converted(Message):
    refusal: str | None = None
    """Why the checkpoint cannot be converted."""
    errno: int | None = None
    """Why the file could not be written."""
