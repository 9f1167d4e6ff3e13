"""The server on real loopback sockets, under the event loop that the service uses."""

import asyncio
import errno
import json
import socket
import stat
import tempfile
from contextlib import asynccontextmanager
from pathlib import Path

import psutil
import pytest
import uvloop

from appliance.config import Settings
from appliance.network import server
from appliance.network.network import Network
from appliance.protocol.errors import Fatal


def on_uvloop(test):
    def run(settings, monkeypatch, caplog):
        uvloop.run(asyncio.wait_for(test(settings, monkeypatch), 30))
        assert not caplog.records

    run.__name__ = test.__name__
    return run


@pytest.fixture
def settings():
    with tempfile.TemporaryDirectory() as state, socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
        free.close()
        yield Settings(port=port, state_dir=state)


@asynccontextmanager
async def serving(settings):
    """Answers with what it knows of the visitor, and never reads a body. /endless streams."""
    network, stop, stream_ended = Network(settings, "svc_1", None), asyncio.Event(), asyncio.Event()

    async def app(scope, receive, send):
        if scope["path"] == "/endless":
            await send({"type": "http.response.start", "status": 200})
            await receive()
            left = asyncio.create_task(receive())
            try:
                while not left.done():
                    await send({"type": "http.response.body", "body": bytes(2**16), "more_body": 1})
                    await asyncio.sleep(0.001)
            finally:
                stream_ended.set()
            return
        visitor = network.visitor(scope)
        body = json.dumps({"owner": visitor.owner, "base": visitor.base_url}).encode()
        status = visitor.refusal.status if visitor.refusal else 200
        length = [(b"content-length", b"%d" % len(body))]
        await asyncio.sleep(0.01)
        await send({"type": "http.response.start", "status": status, "headers": length})
        await send({"type": "http.response.body", "body": body})
        # From 0.23 on, Quart returns only once it has heard of the disconnect.
        assert (await receive())["type"] == "http.disconnect"

    await network.open()
    task = asyncio.create_task(network.serve(app, stop))
    try:
        yield stream_ended
    finally:
        stop.set()
        await task


async def ask(connection, head=b"GET / HTTP/1.1", body=b""):
    reader, writer = connection
    writer.write(head + b"\r\nHost: localhost\r\n\r\n" + body)
    await writer.drain()
    status = int((await reader.readuntil(b"\r\n\r\n")).split()[1])
    return status, json.loads(await reader.readuntil(b"}"))


def connect(settings):
    return asyncio.open_connection("127.0.0.1", settings.port)


def sockets_on(port):
    return [each for each in psutil.Process().net_connections() if each.laddr.port == port]


@on_uvloop
async def test_only_loopback_is_bound_and_only_the_socket_is_the_owner(settings, monkeypatch):
    async with serving(settings):
        assert {each.laddr.ip for each in sockets_on(settings.port)} - {"::1"} == {"127.0.0.1"}
        assert stat.S_IMODE(settings.admin_socket.parent.stat().st_mode) == 0o700
        assert (await ask(await asyncio.open_unix_connection(settings.admin_socket)))[1]["owner"]
        assert not (await ask(await connect(settings)))[1]["owner"]


@on_uvloop
async def test_a_host_without_ipv6_starts(settings, monkeypatch):
    create = socket.create_server

    def without_ipv6(address, *, family, **options):
        if family == socket.AF_INET6:
            raise OSError(errno.EAFNOSUPPORT, "Address family not supported by protocol")
        return create(address, family=family, **options)

    monkeypatch.setattr(socket, "create_server", without_ipv6)
    async with serving(settings):
        assert (await ask(await connect(settings)))[0] == 200


async def test_a_busy_port_names_its_setting(settings):
    with socket.create_server(("127.0.0.1", settings.port)):  # noqa: SIM117
        with pytest.raises(Fatal, match=f"Port {settings.port} is in use.*LMSP_PORT"):
            await Network(settings, "svc_1", None).open()


async def test_a_state_folder_too_long_for_a_socket_is_named_and_nothing_stays_bound(settings):
    settings.state_dir /= Path("x" * 120)
    with pytest.raises(Fatal, match=r"too long.*state_dir"):
        await Network(settings, "svc_1", None).open()
    assert not sockets_on(settings.port)


@on_uvloop
async def test_a_restart_takes_over_the_port_and_the_socket(settings, monkeypatch):
    for _ in range(2):
        async with serving(settings):
            idle = await connect(settings)
            assert (await ask(idle))[0] == 200
        assert await idle[0].read() == b""
        assert not settings.admin_socket.exists()
        settings.admin_socket.touch()  # As a crash would leave it.


@on_uvloop
async def test_an_unread_body_neither_hides_the_answer_nor_blocks_the_next(settings, monkeypatch):
    async with serving(settings):
        connection = await connect(settings)
        head = b"POST / HTTP/1.1\r\nContent-Length: 20000000"
        assert (await ask(connection, head, bytes(20_000_000)))[0] == 200
        assert (await ask(connection))[0] == 200


@on_uvloop
async def test_a_body_that_never_comes_does_not_hold_the_connection(settings, monkeypatch):
    monkeypatch.setattr("appliance.network.connection._LINGER_SECONDS", 0.05)
    async with serving(settings):
        connection = await connect(settings)
        assert (await ask(connection, b"POST / HTTP/1.1\r\nContent-Length: 9"))[0] == 200
        assert await connection[0].read() == b""


@on_uvloop
async def test_a_client_that_never_finishes_its_headers_is_dropped(settings, monkeypatch):
    settings.limits.stall_seconds = 0.1
    async with serving(settings):
        reader, writer = await connect(settings)
        writer.write(b"GET / HTTP/1.1\r\n")
        assert await reader.read() == b""


@on_uvloop
async def test_a_reader_that_stalls_is_dropped(settings, monkeypatch):
    settings.limits.stall_seconds = 0.2
    async with serving(settings) as stream_ended:
        _, writer = await connect(settings)
        writer.write(b"GET /endless HTTP/1.1\r\nHost: localhost\r\n\r\n")
        await stream_ended.wait()
        writer.close()


@on_uvloop
async def test_a_stop_does_not_wait_for_an_endless_stream(settings, monkeypatch):
    monkeypatch.setattr(server, "_GRACE_SECONDS", 0.05)
    async with serving(settings) as stream_ended:
        reader, writer = await connect(settings)
        writer.write(b"GET /endless HTTP/1.1\r\nHost: localhost\r\n\r\n")
        await reader.readline()
    assert stream_ended.is_set()


@on_uvloop
async def test_connections_are_bounded_and_a_closed_one_frees_its_place(settings, monkeypatch):
    monkeypatch.setattr(server, "CONNECTIONS", 2)
    monkeypatch.setattr(server, "REFUSALS", 1)
    async with serving(settings):
        first, second, told, unread = [await connect(settings) for _ in range(4)]
        assert await unread[0].read() == b""
        assert (await ask(told))[0] == 429
        assert await told[0].read() == b""
        assert (await ask(await asyncio.open_unix_connection(settings.admin_socket)))[0] == 200
        first[1].close()
        assert (await ask(second))[0] == 200
        assert (await ask(await connect(settings)))[0] == 200


@on_uvloop
async def test_websockets_are_refused(settings, monkeypatch):
    async with serving(settings):
        reader, writer = await connect(settings)
        writer.write(
            b"GET / HTTP/1.1\r\nHost: localhost\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"
            b"Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n"
        )
        assert b" 403 " in await reader.readline()


@on_uvloop
async def test_no_client_can_switch_to_http2(settings, monkeypatch):
    async with serving(settings):
        reader, writer = await connect(settings)
        writer.write(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
        assert await reader.readexactly(10) == b"HTTP/1.1 4"
        upgrade = b"GET / HTTP/1.1\r\nConnection: Upgrade\r\nUpgrade: h2c\r\nHTTP2-Settings: "
        connection = await connect(settings)
        assert [(await ask(connection, upgrade))[0] for _ in range(2)] == [200, 200]


@on_uvloop
async def test_a_client_that_pipelines_is_served_and_leaves_nothing_behind(settings, monkeypatch):
    async with serving(settings) as stream_ended:
        reader, writer = await connect(settings)
        for path in b"/", b"/endless", b"/":
            writer.write(b"GET %s HTTP/1.1\r\nHost: localhost\r\n\r\n" % path)
        await reader.readuntil(b"chunked")
        writer.transport.abort()
        await stream_ended.wait()
        while any("_admit" in task.get_coro().__qualname__ for task in asyncio.all_tasks()):
            await asyncio.sleep(0.01)
