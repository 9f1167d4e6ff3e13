"""`/v1/models`."""

from collections.abc import Iterable

from appliance.protocol.base import JsonObject
from appliance.protocol.models import Model


def model_object(model: Model) -> JsonObject:
    return {
        "id": model.id,
        "object": "model",
        "created": int(model.modified_at.timestamp()),
        "owned_by": model.backend,
    }


def model_list(models: Iterable[Model]) -> JsonObject:
    return {"object": "list", "data": [model_object(model) for model in models]}
