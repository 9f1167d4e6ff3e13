"""Refuses, by name, what a request asks of a model that cannot do it."""

from appliance.protocol.errors import Problem
from appliance.protocol.models import Model
from appliance.protocol.requests import ResponseRequest


def check_request(model: Model, request: ResponseRequest) -> None:
    can = model.capabilities
    _check_usable(model)
    needs = (
        (True, can.chat or can.completion, "model", "generate text"),
        (request.raw, can.completion, "raw", "continue a raw prompt"),
        (request.suffix is not None, can.infill, "suffix", "fill in the middle (suffix)"),
        (bool(request.images), can.vision, "input", "see the image in the input"),
        (bool(request.tools) and can.chat, can.tools, "tools", "call tools"),
        (request.format.type != "text", can.structured_output, "format", "keep to a JSON format"),
    )
    for asked, able, param, what in needs:
        if asked and not able:
            raise _cannot(model, what, param)


def check_embedder(model: Model) -> None:
    _check_usable(model)
    if not model.capabilities.embeddings:
        raise _cannot(model, "make embeddings", "model")


def _check_usable(model: Model) -> None:
    if model.state == "faulty":
        raise Problem("model_faulty", f"{model.id} cannot be used: {model.fault}", param="model")
    if model.state == "unavailable":
        raise Problem(
            "backend_unavailable", f"{model.id} is unavailable: {model.fault}", retry_after=5
        )


def _cannot(model: Model, what: str, param: str) -> Problem:
    return Problem(
        "unsupported",
        f"{model.id} cannot {what}. Choose a model that can: the list of models gives each one's "
        "capabilities.",
        param=param,
    )
