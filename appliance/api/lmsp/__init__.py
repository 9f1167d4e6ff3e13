"""The LMSP interface."""

from appliance.api.lmsp import box, devices, models, responses, tasks
from appliance.api.lmsp.routing import blueprint

# Importing a module of routes is what registers them.
__all__ = ["blueprint", "box", "devices", "models", "responses", "tasks"]
