"""What a template's source says about the model's output."""


def reasons(template: str | None) -> bool:
    """Whether the model writes reasoning that is told apart from its answer."""
    return any(mark in (template or "") for mark in ("</think>", "[THINK]", "<|channel"))


def has_known_calls(template: str | None) -> bool:
    """Whether the template's own way of writing tool calls is one that can be read."""
    return "<tool_call>" in (template or "")
