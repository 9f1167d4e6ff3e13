"""The LMSP interface as typed calls."""

import asyncio
import re
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Self
from urllib.parse import quote, urlencode
from uuid import uuid4

import httpx2
from pydantic import BaseModel
from pydantic_core import PydanticSerializationError

from appliance.client.connection import (
    Connection,
    PairedConnection,
    SocketConnection,
    TokenConnection,
)
from appliance.client.description import Found, anonymous, describe, normalise_address
from appliance.client.errors import not_paired, parsed, refusal
from appliance.client.events import ending_of, read_events
from appliance.client.keyring import Keyring, Pairing
from appliance.client.outage import Outage
from appliance.protocol.base import validate
from appliance.protocol.devices import (
    Device,
    DeviceList,
    DeviceRequest,
    Paired,
    PairingCode,
    PairingCodeRequest,
    Role,
)
from appliance.protocol.errors import Problem
from appliance.protocol.events import Event
from appliance.protocol.models import Model, ModelList
from appliance.protocol.requests import ResponseRequest
from appliance.protocol.responses import Response
from appliance.protocol.status import ServiceStatus
from appliance.protocol.tasks import (
    PullRequest,
    PullTaskRequest,
    ResponseTaskRequest,
    Task,
    TaskList,
)

# Four keep-alives of a stream. Calls that wait for a model have no such limit.
_SILENCE_SECONDS = 60
_PATIENCE_SECONDS = 600
_POLL_SECONDS = 0.5


class Client:
    """One service. Use it with `async with`. Every failure is a `Problem`."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection

    @classmethod
    def local(cls, socket: Path) -> Self:
        return cls(SocketConnection(socket))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.connection.aclose()

    async def service(self) -> Found:
        return await self.connection.service()

    async def models(self) -> list[Model]:
        return parsed(ModelList, await self.call("GET", "models")).data

    async def model(self, name: str) -> Model:
        return parsed(Model, await self.call("GET", f"models/{_segment(name)}"))

    async def load(self, name: str) -> None:
        await self._require("model_management")
        await self.call("POST", f"models/{_segment(name)}/load", silence=None)

    async def unload(self, name: str) -> None:
        await self._require("model_management")
        await self.call("POST", f"models/{_segment(name)}/unload", silence=None)

    async def delete_model(self, name: str) -> None:
        await self.call("DELETE", f"models/{_segment(name)}")

    async def respond(self, request: ResponseRequest) -> Response:
        body = await self._fitted(request, stream=False)
        return parsed(Response, await self.call("POST", "responses", body, silence=None))

    async def stream(self, request: ResponseRequest) -> AsyncGenerator[Event]:
        """The work stops when the connection does. For an answer that survives, `submit`."""
        await self._require("streaming")
        body = await self._fitted(request, stream=True)
        async with self.open("POST", "responses", body) as reply:
            async for _, event in read_events(reply):
                yield event

    async def response(self, response_id: str) -> Response:
        await self._require("conversations")
        return parsed(Response, await self.call("GET", f"responses/{_segment(response_id)}"))

    async def delete_response(self, response_id: str) -> None:
        await self._require("conversations")
        await self.call("DELETE", f"responses/{_segment(response_id)}")

    async def submit(self, request: ResponseRequest | PullRequest) -> Task:
        await self._require("tasks")
        body = (
            PullTaskRequest(kind="pull", request=request)
            if isinstance(request, PullRequest)
            else ResponseTaskRequest(kind="response", request=await self._fitted(request, False))
        )
        # With the key, a request whose reply was lost can be sent again and still make one task.
        headers = {"Idempotency-Key": str(uuid4())}
        return parsed(Task, await self.call("POST", "tasks", body, headers))

    async def task(self, task_id: str) -> Task:
        return parsed(Task, await self.call("GET", f"tasks/{_segment(task_id)}"))

    async def tasks(self) -> AsyncGenerator[Task]:
        """Newest first, fetched a page at a time."""
        query = ""
        while True:
            page = parsed(TaskList, await self.call("GET", f"tasks{query}"))
            for task in page.data:
                yield task
            if page.next is None:
                return
            query = f"?{urlencode({'after': page.next})}"

    async def cancel(self, task_id: str) -> None:
        await self.call("POST", f"tasks/{_segment(task_id)}/cancel")

    async def delete_task(self, task_id: str) -> None:
        await self.call("DELETE", f"tasks/{_segment(task_id)}")

    async def follow(
        self,
        task_id: str,
        *,
        patience: float = _PATIENCE_SECONDS,
        on_lost: Callable[[Problem], None] = lambda problem: None,
    ) -> AsyncGenerator[Event]:
        """Each event of a task once and in order, across lost connections, restarts and moves.

        `on_lost` is told when a wait begins. It ends in an error after `patience` seconds.
        """
        outage = Outage(patience, on_lost)
        seen: dict[str, str] = {}
        path = f"tasks/{_segment(task_id)}/events"
        while True:
            try:
                if not (await self.service()).description.capabilities.event_resume:
                    yield await self._poll(task_id, outage)
                    return
                async with self.open("GET", path, headers=seen) as reply:
                    outage.connected()
                    async for event_id, event in read_events(reply):
                        outage.end()
                        seen["Last-Event-ID"] = event_id
                        yield event
                return
            except Problem as problem:
                await outage.wait(problem)

    async def _poll(self, task_id: str, outage: Outage) -> Event:
        while (task := await self.task(task_id)).status in {"queued", "running"}:
            outage.end()
            await asyncio.sleep(_POLL_SECONDS)
        return ending_of(task)

    async def device(self) -> Device:
        """The device whose token this client holds."""
        return parsed(Device, await self.call("GET", "devices/self"))

    async def devices(self) -> list[Device]:
        return parsed(DeviceList, await self.call("GET", "devices")).data

    async def add_device(self, name: str, role: Role = "user") -> Paired:
        body = validate(DeviceRequest, {"name": name, "role": role})
        return parsed(Paired, await self.call("POST", "devices", body))

    async def revoke(self, device_id: str = "self") -> None:
        await self.call("DELETE", f"devices/{_segment(device_id)}")

    async def pairing_code(self, role: Role = "user") -> PairingCode:
        body = PairingCodeRequest(role=role)
        return parsed(PairingCode, await self.call("POST", "pairing-codes", body))

    async def status(self) -> ServiceStatus:
        return parsed(ServiceStatus, await self.call("GET", "status"))

    @asynccontextmanager
    async def open(
        self,
        method: str,
        path: str,
        body: BaseModel | None = None,
        headers: Mapping[str, str] = {},
        silence: float | None = _SILENCE_SECONDS,
    ) -> AsyncIterator[httpx2.Response]:
        """Any route below the interface's base. The reply is a success, and not yet read."""
        content = b""
        if body is not None:
            content = _encoded(body)
            headers = {**headers, "Content-Type": "application/json"}
        async with self.connection.open("lmsp", method, path, content, headers, silence) as reply:
            if not reply.is_success:
                await reply.aread()
                raise refusal(reply)
            yield reply

    async def call(
        self,
        method: str,
        path: str,
        body: BaseModel | None = None,
        headers: Mapping[str, str] = {},
        silence: float | None = _SILENCE_SECONDS,
    ) -> httpx2.Response:
        """As `open`, with the reply read."""
        async with self.open(method, path, body, headers, silence) as reply:
            await reply.aread()
            return reply

    async def _require(self, capability: str) -> None:
        service = await self.service()
        if not getattr(service.description.capabilities, capability):
            raise Problem("unsupported", f"{service.name} does not advertise {capability}.")

    async def _fitted(self, request: ResponseRequest, stream: bool) -> ResponseRequest:
        if request.previous_response_id:
            await self._require("conversations")
        stores = (await self.service()).description.capabilities.conversations
        return request.model_copy(update={"stream": stream, "store": request.store and stores})


async def connect(
    service: str | None = None,
    *,
    address: str | None = None,
    token: str | None = None,
    keyring: Keyring | None = None,
) -> Client:
    """A client of a paired service: the one with this name or id, at this address, or the only one.

    A `token` with an `address` needs no pairing. Otherwise it replaces the pairing's token.
    """
    address = address and normalise_address(address)
    if token and not re.fullmatch(r"[!-~]+", token := token.strip()):
        raise Problem("invalid_token", "The token holds spaces or characters that no token has.")
    if token and address and not service:
        return Client(await TokenConnection.to(address, token))
    keyring = keyring or Keyring.default()
    pairing = await choose_pairing(keyring, service, address)
    if token:
        pairing = pairing.model_copy(update={"token": token})
    return Client(PairedConnection(pairing, keyring, address))


async def choose_pairing(keyring: Keyring, service: str | None, address: str | None) -> Pairing:
    if service or not address:
        return keyring.choose(service)
    # Only the address says which service is meant, so no other may stand in when it is silent.
    async with anonymous() as http:
        found = await describe(http, address, "address")
    if pairing := keyring.get(found.id):
        return pairing
    raise not_paired(f"{found.name} is not paired. Run `lmsp connect` with a link or a code.")


def _encoded(body: BaseModel) -> bytes:
    try:
        return body.model_dump_json(exclude_none=True).encode()
    except PydanticSerializationError:
        raise Problem("invalid_request", "The request holds text that is not UTF-8.") from None


def _segment(name: str) -> str:
    """A name as one step of a path, whatever is in it."""
    if not name.strip("."):
        raise Problem("invalid_request", f"{name!r} is not a name or an id.")
    return quote(name, safe=":", errors="replace")
