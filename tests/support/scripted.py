"""`lmsp serve` with a backend that does as it is told, for what a tiny model cannot show.

The last user message is the script, as `script(...)` writes it. Any other text is echoed, a word
at a time. The model `scripted` can do everything; `plain` only chats; `embedder` only embeds.
"""

import asyncio
import json
import math
import os
import struct
from datetime import UTC, datetime
from hashlib import sha256

from appliance.backends.contract import Batch, Finish
from appliance.protocol.errors import Problem
from appliance.protocol.events import PullProgress, ReasoningDelta, TextDelta, ToolCalled
from appliance.protocol.items import Message, ToolCall, text_of
from appliance.protocol.models import Model, ModelCapabilities, Placement
from appliance.protocol.responses import Embeddings, Usage

MODEL = "scripted"


def script(*steps, pause=0.0, stop_reason="stop"):
    """A step is text, or one of these:

    {"count": N}                       "0 ", "1 " and so on
    {"reasoning": TEXT}
    {"call": NAME, "arguments": {...}}
    {"show": "request"}                the request that the backend got, as JSON
    {"sleep": SECONDS}
    {"fail": CODE}
    {"crash": true}                    takes every running job with it, as a dying worker does

    The request is accepted with its first output. `pause` is slept before each step.
    """
    return json.dumps({"script": steps, "pause": pause, "stop_reason": stop_reason})


def counted(count):
    return "".join(f"{number} " for number in range(count))


def _model(name, **capabilities):
    return Model(
        id=name,
        backend="scripted",
        size=1000,
        digest=sha256(name.encode()).hexdigest(),
        modified_at=datetime(2027, 1, 1, tzinfo=UTC),
        architecture="llama",
        name=name,
        context_length=131072,
        capabilities=ModelCapabilities(**capabilities),
    )


def _plan(request):
    said = [
        text_of(i.content) for i in request.items if isinstance(i, Message) and i.role == "user"
    ]
    text = said[-1] if said else ""
    if not text.startswith('{"script"'):
        words = text.split(" ")
        return [f"{word} " for word in words[:-1]] + words[-1:], 0, "stop"
    plan = json.loads(text)
    steps = []
    for step in plan["script"]:
        many = isinstance(step, dict) and "count" in step
        steps += [f"{number} " for number in range(step["count"])] if many else [step]
    return steps, plan["pause"], plan["stop_reason"]


class ScriptedBackend:
    def __init__(self):
        everything = dict.fromkeys(ModelCapabilities.model_fields.keys() - {"embeddings"}, True)
        listed = (
            _model(MODEL, **everything),
            _model("plain", chat=True),
            _model("embedder", embeddings=True),
        )
        self._models = {model.id: model for model in listed}
        self._crashes = 0
        self._running = 0
        self._forgotten = []

    async def start(self): ...

    async def close(self): ...

    async def refresh(self): ...

    def explain_missing(self, name): ...

    def models(self):
        return list(self._models.values())

    def status(self):
        return {"running": self._running, "crashes": self._crashes, "forgotten": self._forgotten}

    async def forget(self, owner, response_id=None):
        self._forgotten.append(response_id or owner)

    async def load(self, model, keep_alive=None):
        await asyncio.sleep(float(os.environ.get("SCRIPTED_LOAD_SECONDS", 0)))
        self._models[model].state = "loaded"
        self._models[model].placement = Placement(layers=2, memory=2000)

    async def unload(self, model):
        self._models[model].state = "available"
        self._models[model].placement = None

    async def delete(self, model):
        del self._models[model]

    async def embed(self, request, owner):
        vectors = []
        for text in request.input:
            raw = [byte - 127.5 for byte in sha256(text.encode()).digest()[:8]][
                : request.dimensions
            ]
            vectors.append(struct.pack(f"<{len(raw)}f", *(x / math.hypot(*raw) for x in raw)))
        return Embeddings(request.model, vectors, sum(len(t.split()) for t in request.input))

    async def generate(self, job):
        steps, pause, stop_reason = _plan(job.request)
        done = int(job.resume[-1]) if job.resume else 0
        crashes = self._crashes
        limit = job.request.max_output_tokens or len(steps)
        self._running += 1
        try:
            for position, step in enumerate(steps[done:limit], done + 1):
                await asyncio.sleep(pause)
                event = await self._perform(step, job, position)
                if self._crashes != crashes:
                    raise Problem("backend_crashed", "The scripted worker died.")
                if event:
                    stop_reason = "tool_calls" if isinstance(event, ToolCalled) else stop_reason
                    yield Batch([event], b"%d" % position)
        finally:
            self._running -= 1
        usage = Usage(input_tokens=10, cached_tokens=4, output_tokens=len(steps[:limit]))
        yield Batch(finish=Finish("length" if limit < len(steps) else stop_reason, usage))

    async def _perform(self, step, job, position):
        match step:
            case str(text):
                return TextDelta(delta=text)
            case {"reasoning": text}:
                return ReasoningDelta(delta=text)
            case {"call": name, "arguments": arguments}:
                call_id = f"call_{job.response_id[-8:]}{position}"
                return ToolCalled(
                    call=ToolCall(id=call_id, name=name, arguments=json.dumps(arguments))
                )
            case {"show": "request"}:
                return TextDelta(delta=job.request.model_dump_json(exclude_defaults=True))
            case {"sleep": seconds}:
                await asyncio.sleep(seconds)
            case {"fail": code}:
                raise Problem(code, "The script said to fail.")
            case {"crash": True}:
                self._crashes += 1
        return None

    def check(self, name):
        if "/" not in name:
            raise Problem("invalid_model_name", "A model's name is OWNER/REPO.")

    async def pull(self, name):
        """A name that ends in `/missing` fails."""
        yield PullProgress(stage="resolving")
        if name.endswith("/missing"):
            raise Problem("model_not_found", "The hub has no such repository.")
        for completed in range(0, 1001, 250):
            await asyncio.sleep(0.05)
            yield PullProgress(stage="downloading", completed=completed, total=1000)
        model = _model(name.rpartition("/")[2].lower() or "pulled", chat=True)
        model.aliases = [name]
        self._models[model.id] = model
        yield model


if __name__ == "__main__":
    from appliance.cli import FATAL_STATUS
    from appliance.cli.serve import serve
    from appliance.core import feed
    from appliance.protocol.errors import Fatal

    feed.HEARTBEAT_SECONDS = float(os.environ.get("SCRIPTED_HEARTBEAT", feed.HEARTBEAT_SECONDS))
    backend = ScriptedBackend()
    try:
        serve(lambda settings, vault: ({"scripted": backend}, backend))
    except Fatal as fault:
        print(fault)
        raise SystemExit(FATAL_STATUS) from None
