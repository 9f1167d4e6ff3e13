"""Real runtimes behind a live appliance: what the contract suite leaves out."""

import base64
import io
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

from tests.backends.upstream import kit, peers
from tests.backends.upstream.kit import WEATHER, model_of, refused, until
from tests.support import lmsp, models
from tests.support.llama_source import llama_cpp_source
from tests.support.service import Service, events, text_in, wait_until
from tests.support.vision_model import vision_model

pytestmark = pytest.mark.slow

ENDLESS = {"raw": True, "temperature": 0, "repeat_penalty": 1}
LETTERS = "a b c d " * 4
# Each makes the starter model seem to Ollama like one that reasons, or one that calls tools.
THINKS = '''TEMPLATE """{{ range .Messages }}{{ if .Thinking }}<think>{{ .Thinking }}</think>\
{{ end }}{{ .Content }}{{ end }}<think>"""'''
CALLS = '''TEMPLATE """{{ .Tools }}{{ range .Messages }}{{ .Content }}{{ if .ToolCalls }}\
{{ range .ToolCalls }}{"name": "{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}\
{{ end }}{{ end }}{{ end }}"""'''


def test_killing_and_restarting_an_upstream_under_load_hangs_nothing(tmp_path):
    flags = ("-m", models.starter(), "-a", "chat", "-np", 2)
    with (
        peers.LlamaServer(tmp_path, *flags, context=4096) as victim,
        peers.LlamaServer(tmp_path, *flags) as other,
        Service(tmp_path, config=kit.config(victim.settings("a"), other.settings("b"))) as service,
        ThreadPoolExecutor(8) as pool,
    ):
        device, begun = service.device(), []

        def state():
            return device.get(f"{lmsp.API}/models/a/chat").json().get("state")

        def is_working():
            return any(s["is_processing"] for s in service.http().get(f"{victim.url}/slots").json())

        def stream(model, **fields):
            with lmsp.open_stream(device, LETTERS, model, **ENDLESS, **fields) as reply:
                if reply.status_code != 200:
                    return json.loads(reply.read())["code"]
                numbered = events(reply)
                next(numbered)
                begun.append(model)
                *_, (_, last) = numbered
                return (last["response"]["error"] or {}).get("code")

        wait_until(lambda: service.log.count("upstream available") == 2)
        interrupted = lmsp.submit(device, LETTERS, "a/chat", **ENDLESS)
        seen = text_in(lmsp.follow(device, interrupted, most=2))
        streams = [pool.submit(stream, "a/chat") for _ in range(4)]
        wait_until(lambda: begun)
        # Both of the server's places are taken, so this one has no output.
        waiting = lmsp.submit(device, LETTERS, "a/chat", **ENDLESS, max_output_tokens=4)
        bystander = pool.submit(stream, "b/chat", max_output_tokens=40)
        wait_until(lambda: "b/chat" in begun)

        victim.kill()
        assert {each.result(60) for each in streams} == {"upstream_error", "backend_unavailable"}
        assert bystander.result(120) is None
        lost = lmsp.ended(device, interrupted)
        assert (lost["status"], lost["error"]["code"]) == ("failed", "upstream_error")
        assert lost["result"]["output_text"].startswith(seen)
        wait_until(lambda: state() == "unavailable")
        assert lmsp.task(device, waiting)["status"] == "queued"

        victim.start()
        assert lmsp.ended(device, waiting)["result"]["usage"]["output_tokens"] == 4
        assert state() == "loaded"

        # The server stops working for a client that has left.
        with lmsp.open_stream(device, LETTERS, "a/chat", **ENDLESS) as reply:
            next(numbered := events(reply))
            assert is_working()
            numbered.close()
        wait_until(lambda: not is_working(), seconds=10)


async def test_ollama_passes_reasoning_and_tool_calls_through(tmp_path):
    with peers.Ollama(tmp_path) as peer:
        peer.create("thinks", models.starter(), THINKS)
        peer.create("calls", models.starter(), CALLS)
        async with kit.upstream(**peer.settings("up")) as backend:
            await until(backend.models)
            thinks, calls = "up/thinks:latest", "up/calls:latest"
            assert model_of(backend, thinks).capabilities.reasoning
            assert model_of(backend, calls).capabilities.tools
            choice, _ = await kit.answer(backend, thinks, reasoning="high", max_output_tokens=4)
            assert [item.type for item in choice.output] == ["reasoning"]

            # The model is too small to call a tool by itself, so a schema makes it write one.
            written = {"name": {"const": "weather"}, "arguments": WEATHER["parameters"]}
            schema = {"type": "object", "properties": written, "required": list(written)}
            fields = {"tools": [WEATHER], "format": {"type": "json_schema", "schema": schema}}
            choice, first = await kit.answer(backend, calls, **fields, max_output_tokens=99)
            call = choice.output[-1]
            assert (choice.stop_reason, list(json.loads(call.arguments))) == (
                "tool_calls",
                ["city"],
            )
            result = {"type": "tool_result", "call_id": call.id, "content": "It rains."}
            history = [{"role": "user", "content": "Hello"}, call, result]
            _, second = await kit.answer(backend, calls, history, **fields, max_output_tokens=1)
            assert second.input_tokens > first.input_tokens + 12

            # Each tool has a definition of its own under one name.
            def tool(name, unit):
                parameters = {"properties": {"unit": {"$ref": "#/$defs/U"}}, "required": ["unit"]}
                definitions = {"$defs": {"U": {"enum": [unit]}}}
                return {"name": name, "parameters": parameters | definitions, "strict": True}

            units = {"heat": {"unit": "K"}, "weigh": {"unit": "kg"}, "wait": {}}
            tools = [tool("heat", "K"), tool("weigh", "kg"), {"name": "wait"}]
            for seed, forced in enumerate([*["required"] * 4, *({"name": name} for name in units)]):
                fields = {"tools": tools, "tool_choice": forced, "seed": seed, "temperature": 2}
                choice, _ = await kit.answer(backend, calls, **fields, max_output_tokens=99)
                (call,) = choice.output
                assert json.loads(call.arguments) == units[call.name]
                assert forced in ("required", {"name": call.name})


async def test_llama_server_passes_reasoning_through_and_takes_its_key(tmp_path):
    (tmp_path / "key").write_text("sesame\n")
    template = llama_cpp_source() / "models" / "templates" / "Qwen3.5-4B.jinja"
    flags = ("-m", models.starter(), "-a", "m", "--chat-template-file", template)
    with peers.LlamaServer(tmp_path, *flags, "--api-key-file", tmp_path / "key") as peer:
        async with kit.upstream(**peer.settings("up")) as keyless:
            await until(lambda: "key_file" in keyless.status().get("fault", ""))
        async with kit.upstream(**peer.settings("up"), key_file=tmp_path / "key") as backend:
            (model,) = await until(backend.models)
            assert (model.capabilities.reasoning, model.capabilities.tools) == (True, True)
            for on, kind in ((True, "reasoning"), (False, "message")):
                choice, _ = await kit.answer(backend, "up/m", reasoning=on, max_output_tokens=4)
                assert [item.type for item in choice.output] == [kind]


async def test_llama_server_as_a_router_loads_and_unloads_when_told(tmp_path):
    (folder := tmp_path / "models").mkdir()
    (folder / "m.gguf").symlink_to(models.starter())
    with peers.LlamaServer(tmp_path, "--models-dir", folder) as peer:
        async with kit.upstream(**peer.settings("up")) as backend:
            (model,) = await until(backend.models)
            assert (model.id, model.state, model.context_length) == ("up/m", "available", None)
            await backend.load("up/m")
            (model,) = backend.models()
            assert (model.state, model.context_length) == ("loaded", peers.CONTEXT)
            assert not model.capabilities.tools
            await backend.unload("up/m")
            (model,) = backend.models()
            assert (model.state, model.context_length) == ("available", peers.CONTEXT)
            assert (await kit.answer(backend, "up/m", max_output_tokens=2))[0].output_text


async def test_llama_server_sees_an_image(tmp_path):
    weights, projector = vision_model()
    Image.new("RGB", (64, 64), "red").save(picture := io.BytesIO(), "JPEG")

    def showing(data):
        question = {"type": "text", "text": "What colour is this? One word."}
        return [{"role": "user", "content": [{"type": "image", "data": data}, question]}]

    with peers.LlamaServer(tmp_path, "-m", weights, "--mmproj", projector) as peer:
        async with kit.upstream(**peer.settings("up")) as backend:
            (model,) = await until(backend.models)
            assert model.capabilities.vision
            red = showing(base64.encodebytes(picture.getvalue()).decode())
            choice, _ = await kit.answer(backend, model.id, red, temperature=0, max_output_tokens=4)
            assert "red" in choice.output_text.lower()
            await refused(kit.answer(backend, model.id, showing("AAAA")), "invalid_request")
