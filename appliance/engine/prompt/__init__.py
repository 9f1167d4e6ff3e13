"""From a request to the tokens that the model reads."""

from appliance.engine.prompt.prompt import ImageSpan, Prompt
from appliance.engine.prompt.prompter import Prompter

__all__ = ["ImageSpan", "Prompt", "Prompter"]
