"""The page by keyboard, to a screen reader, and on a narrow screen."""

import pytest
from playwright.sync_api import expect

from tests.page.browsing import PHONE, ask, button, pairing_link, press, visit
from tests.support.scripted import script

pytestmark = pytest.mark.slow

OVERFLOW = """() => [...document.querySelectorAll("html, .scroller")]
    .some((node) => node.scrollWidth > node.clientWidth)"""


def tab_to(page, target):
    expect(target).to_be_visible()
    for _ in range(30):
        if target.evaluate("node => node === document.activeElement"):
            return
        page.keyboard.press("Tab")
    pytest.fail(f"the Tab key never reaches {target}")


def use(page, target):
    tab_to(page, target)
    page.keyboard.press("Enter")


def unnamed_controls(page):
    tree = page.context.new_cdp_session(page).send("Accessibility.getFullAXTree")["nodes"]
    roles = {"button", "link", "textbox", "combobox", "radio", "image"}
    controls = [node for node in tree if not node["ignored"] and node["role"]["value"] in roles]
    assert controls
    return [node for node in controls if not node["name"]["value"]]


def test_the_keyboard_alone_pairs_chats_stops_and_deletes(open_page, scripted):
    page = open_page()
    page.goto(pairing_link(scripted))
    use(page, button(page, "Pair"))
    message = page.get_by_label("Message", exact=True)
    expect(message).to_be_focused()
    for key in "a", "Shift+Enter", "b", "Enter":
        page.keyboard.press(key)
    expect(page.locator("#announcer")).to_have_text("a b")
    assert page.locator(".question").text_content() == "a\nb"

    page.keyboard.insert_text(script({"sleep": 600}))
    page.keyboard.press("Enter")
    use(page, button(page, "Stop"))
    expect(page.locator("#announcer")).to_have_text("Stopped")
    expect(message).to_be_focused()

    use(page, button(page, "Delete this conversation"))
    expect(button(page, "Cancel")).to_be_focused()
    use(page, button(page, "Delete"))
    expect(page.get_by_role("heading", name="New chat")).to_be_visible()


def test_a_phone_s_menu_holds_the_focus_and_gives_it_back(paired, scripted):
    page = paired(scripted, **PHONE)
    use(page, button(page, "Menu"))
    expect(page.get_by_role("navigation")).to_be_focused()
    expect(page.locator("main")).to_have_attribute("inert", "")
    page.keyboard.press("Escape")
    expect(button(page, "Menu")).to_be_focused()
    visit(page, "Connect an application")
    expect(page.get_by_role("heading", name="Connect an application")).to_be_focused()


def test_every_place_fits_a_small_phone_and_names_its_controls(paired, scripted):
    page = paired(scripted, "admin", "W" * 200, viewport={"width": 320, "height": 568})

    def check():
        assert not page.evaluate(OVERFLOW), page.url
        assert not unnamed_controls(page), page.url

    ask(page, f"{'w' * 300}\n\n```\n{'code ' * 50}\n```\n\n{'|cell' * 20}|\n{'|-' * 20}|")
    check()
    for place, ready in ("Connect", "Copy the code"), ("Models", "Delete plain"):
        visit(page, place)
        expect(button(page, ready)).to_be_visible()
        check()
    visit(page, "Devices")
    press(page, "Show a code")
    expect(button(page, "Copy: Link")).to_be_visible()
    expect(page.get_by_text("This device", exact=True)).to_be_visible()
    check()
    for path in "pair", "help":
        page.goto(f"{scripted.url}/{path}", wait_until="networkidle")
        check()
