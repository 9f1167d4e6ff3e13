"""A good body for each route that takes a request, with as many fields as will go together."""

SCHEMA = {"type": "object", "properties": {"a": {"enum": ["b", 1]}}, "required": ["a"]}
FUNCTION = {"name": "f", "description": "F.", "parameters": SCHEMA}
SAMPLING = {"temperature": 1, "top_p": 0.9, "top_k": 5, "min_p": 0.1, "typical_p": 0.9, "seed": 1}
SAMPLING |= {"repeat_penalty": 1.1, "repeat_last_n": 4, "presence_penalty": 1, "stop": ["zz"]}
CALL = {"id": "c", "function": {"name": "f", "arguments": "{}"}}
CHAT = {
    "messages": [
        {"role": "user", "content": [{"type": "text", "text": "a"}], "images": []},
        {"role": "assistant", "tool_calls": [CALL], "thinking": "t", "reasoning": "t"},
        {"role": "tool", "tool_call_id": "c", "content": "b"},
    ],
    "tools": [{"type": "function", "function": FUNCTION}],
    "logprobs": True,
    "top_logprobs": 1,
    "stream": True,
}
OLLAMA = {"options": SAMPLING | {"num_predict": 2}, "keep_alive": "5m", "think": False}
_LMSP = {
    "input": [
        {"role": "user", "content": [{"type": "text", "text": "a"}]},
        {"type": "reasoning", "text": "t"},
        {"type": "tool_call", "id": "c", "name": "f", "arguments": "{}"},
        {"type": "tool_result", "call_id": "c", "content": "b"},
    ],
    "tools": [FUNCTION | {"strict": True}],
    "format": {"type": "json_schema", "schema": SCHEMA},
    "logit_bias": {"300": 1},
    "metadata": {"a": "b"},
}
_GENERATING = {
    "/lmsp/v1/responses": _LMSP | SAMPLING | {"logprobs": 1, "n": 2, "truncation": "auto"},
    "/v1/chat/completions": CHAT
    | SAMPLING
    | {"tool_choice": {"type": "function", "function": {"name": "f"}}, "max_tokens": 2},
    "/v1/completions": SAMPLING | {"prompt": ["a"], "logprobs": 1, "n": 2, "max_tokens": 2},
    "/v1/responses": {
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "a"}]},
            {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "a"}]},
            {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "c", "output": "b"},
        ],
        "tools": [{"type": "namespace", "name": "n", "tools": [FUNCTION]}, {"type": "web_search"}],
        "tool_choice": {"type": "function", "name": "f", "namespace": "n"},
        "text": {"format": {"type": "json_schema", "schema": SCHEMA}},
        "stream": True,
        "background": True,
    },
    "/api/chat": CHAT | OLLAMA | {"format": SCHEMA},
    "/api/generate": OLLAMA | {"prompt": "a", "system": "b", "raw": False, "stream": False},
}
_EMBEDDING = {
    "/v1/embeddings": {"input": ["a"], "dimensions": 4, "encoding_format": "base64"},
    "/api/embed": {"input": ["a"], "dimensions": 4, "truncate": True},
    "/api/embeddings": {"prompt": "a"},
}
BODIES = {path: body | {"model": "chat"} for path, body in _GENERATING.items()}
BODIES |= {path: body | {"model": "embedder"} for path, body in _EMBEDDING.items()}
