"""The catalog."""

from appliance.api.context import core
from appliance.api.lmsp.routing import route
from appliance.protocol.models import Model, ModelList

LOAD_PROBLEMS = (
    "model_not_found",
    "model_faulty",
    "unsupported",
    "insufficient_memory",
    "load_failed",
    "engine_missing",
    "backend_crashed",
    "backend_unavailable",
    "upstream_error",
)


@route("GET /models")
async def list_models() -> ModelList:
    """List the models of every backend."""
    return ModelList(data=await core().catalog.models())


@route("GET /models/<model:model_id>", problems=("model_not_found", "backend_unavailable"))
async def get_model(model_id: str) -> Model:
    """One model, by its id or an alias."""
    return await core().catalog.get(model_id)


@route("POST /models/<model:model_id>/load", access="admin", problems=LOAD_PROBLEMS)
async def load_model(model_id: str) -> Model:
    """Load a model. Returns once it is ready."""
    return await core().catalog.load(model_id)


@route("POST /models/<model:model_id>/unload", access="admin", problems=LOAD_PROBLEMS)
async def unload_model(model_id: str) -> Model:
    """Unload a model, once its running requests have ended."""
    return await core().catalog.unload(model_id)


@route(
    "DELETE /models/<model:model_id>",
    status=204,
    access="admin",
    problems=(
        "model_not_found",
        "model_busy",
        "model_read_only",
        "unsupported",
        "backend_unavailable",
    ),
)
async def delete_model(model_id: str) -> None:
    """Delete a model's files."""
    await core().catalog.delete(model_id)
