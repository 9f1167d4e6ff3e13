"""The page against the real engine and the starter model."""

import subprocess
import sys

import pytest
from playwright.sync_api import expect

from tests.page.browsing import (
    await_first_words,
    button,
    client_of,
    copied,
    finished,
    press,
    send,
    tasks_of,
    visit,
)
from tests.support import models
from tests.support.hub import Hub
from tests.support.service import Service

pytestmark = pytest.mark.slow

MODEL = "tiny-gguf:q8_0"


@pytest.fixture(scope="module")
def hub():
    with Hub() as hub:
        yield hub


@pytest.fixture(scope="module")
def box(tmp_path_factory, hub):
    config = f"""
        hub.url = "{hub.url}"
        models."{models.starter().stem}".sampling.temperature = 0
    """
    folder = tmp_path_factory.mktemp("box")
    with Service(folder, models=[models.starter()], config=config) as service:
        yield service


def test_a_conversation_goes_on_stops_and_shows_in_the_gauges(paired, box):
    page = paired(box, "admin")
    turn = send(page, "What is the capital of France?")
    expect(finished(turn)).to_contain_text("Paris")
    turn = send(page, "Write a long story about that city.")
    await_first_words(turn)
    press(page, "Stop")
    expect(turn).to_contain_text("Stopped")
    stopped, first = tasks_of(client_of(page, box))
    assert stopped["status"] == "cancelled"
    assert stopped["result"]["previous_response_id"] == first["result"]["id"]

    visit(page, "Models and load")
    expect(page.locator(".gauges")).to_contain_text("tokens/s")
    expect(page.get_by_role("region", name="Models")).to_contain_text("Runs on ")


def test_each_example_works_as_copied_with_a_token_of_its_own(paired, box):
    page = paired(box, "admin")
    visit(page, "Connect an application")
    page.get_by_label("Name of the application").fill("Editor")
    press(page, "Create a token")
    device = box.http(copied(page, "Copy: Token")).get("/lmsp/v1/devices/self").json()
    assert (device["name"], device["role"]) == ("Editor", "user")

    def output(example, program, then=""):
        page.get_by_role("radio", name=example).check()
        command = [program, "-c", copied(page, "Copy the code") + then]
        options = {"env": {"no_proxy": "*"}, "capture_output": True, "text": True}
        return subprocess.run(command, check=True, **options).stdout

    assert "blue" in output("curl", "bash")
    assert "blue" in output("OpenAI", sys.executable)
    assert "blue" in output("Ollama", sys.executable)
    listing = '\ncurl -f "$OPENAI_BASE_URL/models" -H "Authorization: Bearer $OPENAI_API_KEY"'
    assert models.starter().stem.lower() in output("Variables", "bash", listing)


def test_a_model_is_pulled_through_a_reload_then_loaded_unloaded_and_deleted(paired, box, hub):
    hub.add("some/tiny-GGUF", {"tiny-Q8_0.gguf": models.starter().read_bytes()})
    page = paired(box, "admin")
    visit(page, "Models and load")
    pulls = page.get_by_role("region", name="Pull a model")
    for held_at, cancelling in (30_000_000, True), (70_000_000, False):
        hub.hold_after = held_at
        page.get_by_label("Name of the model").fill("some/tiny-GGUF")
        press(page, "Pull")
        expect(pulls).to_contain_text("of 145 MB")
        if cancelling:
            press(pulls, "Cancel")
            expect(pulls).to_contain_text("Cancelled")
    page.reload()
    expect(pulls).to_contain_text("of 145 MB")
    assert 0 < pulls.get_by_role("progressbar").evaluate("bar => bar.position") < 0.5
    hub.release()
    expect(pulls).to_contain_text(f"Ready as {MODEL}")

    row = page.get_by_role("listitem").filter(has=button(page, f"Delete {MODEL}"))
    press(row, f"Load {MODEL}")
    expect(row).to_contain_text("Runs on ")
    press(row, f"Unload {MODEL}")
    expect(row).to_contain_text("Not loaded")
    press(row, f"Delete {MODEL}")
    press(page, "Delete")
    expect(row).to_be_hidden()
    assert not list(box.models_dir.rglob("tiny*.gguf"))
