"""A real Chromium, and what a person does in it."""

import json
import shutil
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from tests.support.needs import require

PHONE = {"viewport": {"width": 390, "height": 844}, "is_mobile": True, "has_touch": True}
DESKTOP = {"viewport": {"width": 1280, "height": 800}}

# These limits only keep a broken test from hanging.
PATIENCE_MS = 60_000
expect.set_options(timeout=PATIENCE_MS)


@contextmanager
def chromium(**options):
    program = shutil.which("chromium")
    require(program, "chromium")
    offline = [
        "--disable-background-networking",
        "--no-proxy-server",
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE 192.168.77.*",
    ]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=offline, **options)
        yield browser
        browser.close()


@contextmanager
def new_page(browser, **options):
    """A browser with nothing stored. A script's error or a breach of the policy fails the test."""
    faults = []

    def note(message):
        if message.type == "error" and "Failed to load resource" not in message.text:
            faults.append(message.text)

    permissions = ["clipboard-read", "clipboard-write"]
    with browser.new_context(permissions=permissions, **(DESKTOP | options)) as context:
        context.set_default_timeout(PATIENCE_MS)
        context.on("console", note)
        context.on("weberror", lambda fault: faults.append(fault.error.stack or fault.error))
        yield context.new_page()
    assert not faults, faults


def pairing_link(service, role="user"):
    with service.owner() as owner:
        return owner.post("/lmsp/v1/pairing-codes", json={"role": role}).json()["link"]


def pair(page, link, name="Test browser"):
    page.goto(link)
    page.get_by_label("Name of this device").fill(name)
    press(page, "Pair")
    expect(page.get_by_role("heading", name="New chat")).to_be_visible()


def client_of(page, service):
    """An HTTP client that is the same device as the page."""
    return service.http(page.evaluate("localStorage.getItem('lmsp.token')"))


def button(scope, name):
    return scope.get_by_role("button", name=name, exact=True)


def press(scope, name):
    button(scope, name).click()


def visit(page, place):
    if button(page, "Menu").is_visible():
        press(page, "Menu")
    page.get_by_role("link", name=place).click()


def send(page, text):
    """Returns the new turn, as soon as the box has accepted it."""
    expect(button(page, "Send")).to_be_visible()
    turn = page.get_by_role("article").nth(page.get_by_role("article").count())
    page.get_by_label("Message", exact=True).fill(text)
    press(page, "Send")
    expect(turn).to_be_visible()
    return turn


def finished(turn):
    """Waits for the end of a turn, and returns its answer."""
    expect(turn.locator(".turn-footer > span")).to_be_visible()
    return turn.locator(".answer")


def await_first_words(turn):
    """Returns at once, where `expect` may look again only after a quick model has finished."""
    turn.locator(".answer").evaluate("""async (answer) => {
        while (answer.textContent.length < 40) await new Promise(requestAnimationFrame);
    }""")


def ask(page, text):
    return finished(send(page, text))


def copied(scope, name):
    press(scope, name)
    return getattr(scope, "page", scope).evaluate("navigator.clipboard.readText()")


def tasks_of(client):
    return client.get("/lmsp/v1/tasks").json()["data"]


def history_in(answer):
    """The messages that the scripted backend shows for {"show": "request"}."""
    items = json.loads(copied(answer.locator("xpath=.."), "Copy the answer"))["input"]
    return [(item["role"], item["content"]) for item in items]
