"""Pairing a browser, and the end of a pairing."""

import re

import pytest
from playwright.sync_api import expect

from appliance.protocol.pairing import PairingLink
from tests.page.browsing import PHONE, client_of, pair, pairing_link, press, visit

pytestmark = pytest.mark.slow


def test_a_preview_does_not_spend_the_code_and_a_used_one_says_what_to_do(open_page, scripted):
    link = pairing_link(scripted)
    preview = open_page()
    preview.goto(link, wait_until="networkidle")
    expect(preview.get_by_label("Pairing code")).to_have_value(PairingLink.parse(link).code)

    phone = open_page(**PHONE)
    pair(phone, link, "Maya's phone")
    assert phone.url == f"{scripted.url}/"
    assert client_of(phone, scripted).get("/lmsp/v1/devices/self").json()["name"] == "Maya's phone"

    press(preview, "Pair")
    expect(preview.get_by_role("alert")).to_contain_text("Get another with lmsp pair")
    phone.goto(link)
    expect(phone.get_by_text("already paired, as Maya's phone")).to_be_visible()


def test_a_stranger_is_led_to_pairing_and_may_type_the_code_carelessly(open_page, scripted):
    page = open_page()
    page.goto(scripted.url)
    code = PairingLink.parse(pairing_link(scripted)).code
    page.get_by_label("Pairing code").fill(code.lower().replace("-", " "))
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", name="New chat")).to_be_visible()


def test_a_revoked_device_is_told_so(paired, scripted):
    page = paired(scripted)
    client_of(page, scripted).delete("/lmsp/v1/devices/self").raise_for_status()
    visit(page, "Connect an application")
    expect(page.get_by_text("The box no longer knows this device")).to_be_visible()


def test_unpairing_ends_the_token(paired, scripted):
    page = paired(scripted)
    client = client_of(page, scripted)
    press(page, "Unpair this device")
    press(page, "Unpair")
    expect(page).to_have_url(re.compile("/pair$"))
    assert client.get("/lmsp/v1/models").status_code == 401


@pytest.mark.parametrize(
    ("agent", "system"),
    [
        ("iPhone; CPU iPhone OS 18_0 like Mac OS X", "iOS"),
        ("Linux; Android 15", "Android"),
        ("Macintosh; Intel Mac OS X 10_15_7", "macOS"),
        ("Windows NT 10.0; Win64; x64", "Windows"),
        ("X11; Linux x86_64", "Linux"),
    ],
)
def test_the_help_unfolds_the_steps_for_the_visitor_s_system(open_page, scripted, agent, system):
    page = open_page(user_agent=f"Mozilla/5.0 ({agent})")
    page.goto(f"{scripted.url}/help")
    expect(page.locator("details[open] summary")).to_contain_text(system)
    expect(page.get_by_text("nothing to install")).to_be_visible()
