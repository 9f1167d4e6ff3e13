"""Running the box: models, pulls and devices."""

import shutil
import subprocess

import pytest
from playwright.sync_api import expect

from tests.page.browsing import PHONE, button, client_of, copied, pair, press, visit
from tests.support.needs import require

pytestmark = pytest.mark.slow


def scan(picture):
    require(shutil.which("zbarimg"), "zbarimg (zbar-tools)")
    command = ["zbarimg", "-q", "--raw", "--nodbus", "png:-"]
    return subprocess.run(command, input=picture, capture_output=True, check=True).stdout.decode()


def test_the_qr_code_admits_the_next_device_and_revoking_ends_it(paired, open_page, scripted):
    admin = paired(scripted, "admin", color_scheme="dark")
    visit(admin, "Devices")
    press(admin, "Show a code")
    link = scan(admin.get_by_role("img", name="QR code").screenshot()).strip()
    assert link == copied(admin, "Copy: Link")
    expect(admin.get_by_text("works only on the box itself")).to_be_visible()

    phone = open_page(**PHONE)
    pair(phone, link, "Next phone")
    client = client_of(phone, scripted)
    assert client.get("/lmsp/v1/devices/self").json()["role"] == "user"
    row = admin.get_by_role("listitem").filter(has_text="Next phone")
    expect(row).to_contain_text("Last seen just now")
    expect(admin.get_by_role("img", name="QR code")).to_be_hidden()

    press(row, "Revoke Next phone")
    press(admin, "Cancel")
    assert client.get("/lmsp/v1/models").status_code == 200
    press(row, "Revoke Next phone")
    press(admin, "Revoke")
    expect(row).to_be_hidden()
    assert client.get("/lmsp/v1/models").status_code == 401


def test_a_user_gets_the_addresses_and_nothing_of_an_admin_s(paired, scripted):
    page = paired(scripted)
    expect(page.locator("#places a")).to_have_text(["New chat", "Connect an application"])
    visit(page, "Connect an application")
    assert copied(page, "Copy: OpenAI") == f"{scripted.url}/v1"
    expect(page.get_by_text("Ask an admin")).to_be_visible()
    page.goto(f"{scripted.url}/#devices")
    expect(page.get_by_role("heading", name="New chat")).to_be_visible()


def test_a_box_without_models_leads_its_admin_to_pull_one(paired, own_box):
    for model in "scripted", "plain":
        own_box.owner().delete(f"/lmsp/v1/models/{model}").raise_for_status()
    user, admin = paired(own_box), paired(own_box, "admin")
    expect(button(user, "Send")).to_be_disabled()
    visit(admin, "Pull a model")

    def pull(name):
        admin.get_by_label("Name of the model").fill(name)
        press(admin, "Pull")

    pull("nameless")
    expect(admin.locator("form").get_by_role("alert")).to_contain_text("OWNER/REPO")
    pull("some/missing")
    expect(admin.get_by_role("listitem").filter(has_text="no such repository")).to_be_visible()
    odd = "it's <b>#1?"
    pull(f"some/{odd}")
    press(admin, f"Load {odd}")
    expect(button(admin, f"Unload {odd}")).to_be_focused()
    expect(user.get_by_label("Model", exact=True)).to_have_value(odd)

    visit(admin, "Connect an application")
    admin.get_by_label("Name of the application").fill("Editor")
    press(admin, "Create a token")
    expect(admin.locator("pre")).to_contain_text("lmsp_")
    command = ["bash", "-c", copied(admin, "Copy the code")]
    done = subprocess.run(command, env={"no_proxy": "*"}, capture_output=True, check=True)
    assert b'"content":"Why is the sky blue?"' in done.stdout
