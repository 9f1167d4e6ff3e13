"""The library against the appliance itself."""

import asyncio
import sys

import pytest

from appliance.client import Client, Keyring, connect, pair
from appliance.protocol.errors import Problem
from appliance.protocol.events import TextDelta
from appliance.protocol.requests import ResponseRequest
from appliance.protocol.tasks import PullRequest
from tests.support.lan import Lan
from tests.support.laptop import link_of
from tests.support.scripted import MODEL, counted, script
from tests.support.service import ROOT, Service


def asking(text, **fields):
    return ResponseRequest(model=MODEL, input=text, **fields)


@pytest.fixture
async def client(scripted):
    await pair(link_of(scripted))
    async with await connect() as client:
        yield client


async def test_an_answer_is_the_same_whole_streamed_and_stored(client):
    text = "line\u2028separator \x85 مرحبا 🙂\r\nend"
    whole = await client.respond(asking(text))
    streamed = [event async for event in client.stream(asking(text))]
    assert (
        whole.output_text == "".join(e.delta for e in streamed if isinstance(e, TextDelta)) == text
    )
    assert await client.response(whole.id) == whole
    await client.delete_response(whole.id)
    with pytest.raises(Problem) as raised:
        await client.response(whole.id)
    assert (raised.value.code, raised.value.status) == ("not_found", 404)


async def test_null_in_a_schema_reaches_the_service(client):
    schema = {"type": "object", "properties": {"a": {"const": None}}}
    shown = await client.respond(
        asking(script({"show": "request"}), tools=[{"name": "f", "parameters": schema}])
    )
    assert '"const":null' in shown.output_text


async def test_every_page_of_tasks_is_listed(client):
    submitted = [task.id for task in await asyncio.gather(*map(client.submit, [asking("a")] * 55))]
    assert [task.id async for task in client.tasks()] == sorted(submitted, reverse=True)


async def test_a_name_cannot_lead_to_another_route(client):
    for name in "../devices/self", "x?y#z", "..", "":
        with pytest.raises(Problem) as raised:
            await client.delete_task(name)
        assert raised.value.status in {400, 404}
    assert (await client.device()).role == "user"


async def test_a_user_is_told_what_needs_an_admin(client):
    with pytest.raises(Problem) as raised:
        await client.submit(PullRequest(model="a/b"))
    assert raised.value.code == "admin_required"


async def test_a_damaged_pairing_file_is_named(client):
    [file] = Keyring.default().folder.iterdir()
    file.write_text("{")
    with pytest.raises(Problem, match=f"{file} is damaged"):
        await connect()


@pytest.mark.slow
@pytest.mark.parametrize("ending", [Service.kill, Service.stop])
async def test_a_task_is_followed_across_a_restart(tmp_path, ending):
    with Service(tmp_path / "box", scripted=True) as service:
        await pair(link_of(service))
        async with (
            await connect() as remote,
            Client.local(service.state_dir / "run/admin.sock") as local,
        ):
            losses, begun = [], asyncio.Barrier(3)

            async def follow(client):
                task = await client.submit(asking(script({"count": 150}, pause=0.02)))
                text = ""
                async for event in client.follow(task.id, on_lost=losses.append):
                    if isinstance(event, TextDelta):
                        if not text:
                            await begun.wait()
                        text += event.delta
                return text

            texts = asyncio.gather(follow(remote), follow(local))
            await begun.wait()
            await asyncio.to_thread(lambda: (ending(service), service.start()))
            assert await texts == [counted(150)] * 2
            assert len(losses) >= 2


@pytest.mark.slow
def test_the_manuals_example_runs(tmp_path):
    example = (ROOT / "docs/library.md").read_text().split("```python\n")[1].partition("```")[0]
    # In a process of its own, nothing else keeps discovery from the real network.
    with Lan() as lan:
        host = lan.host(None)
        with Service(tmp_path / "box", scripted=True, prefix=host.command()) as service:
            done = host.run(sys.executable, "-c", example, link_of(service))
    assert (done.stdout, done.stderr) == ("Why is the sky blue?", "")
