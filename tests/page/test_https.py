"""A phone on the LAN, from the QR code in the log to an answer that outlives the box."""

import os
import shutil
import subprocess

import pytest
from playwright.sync_api import Error, expect

from appliance.protocol.pairing import PairingLink
from tests.network.visiting import BOX, HTTP, HTTPS, PHONE, latest_link
from tests.page import browsing
from tests.page.browsing import (
    await_first_words,
    chromium,
    copied,
    finished,
    new_page,
    pair,
    press,
    send,
    visit,
)
from tests.support import models
from tests.support.needs import require
from tests.support.qr import scan
from tests.support.service import Service

pytestmark = pytest.mark.slow

QUESTION = "Write a long story about a lighthouse."


@pytest.fixture
def box(lan, tmp_path):
    config = f"""
        lan.enabled = true
        models."{models.starter().stem}".sampling.max_output_tokens = 250
        models."{models.starter().stem}".sampling.temperature = 0
    """
    prefix = lan.host(BOX).command()
    service = Service(tmp_path / "box", models=[models.starter()], config=config, prefix=prefix)
    del service.env["LMSP_PORT"]
    with service:
        yield service


def install_authority(link, home):
    """Meets the warning, finds the help over plain HTTP, and does as it says."""
    require(shutil.which("certutil"), "certutil (libnss3-tools)")
    with chromium() as browser, new_page(browser, **browsing.PHONE) as page:
        warned = page.context.new_page()
        with pytest.raises(Error, match="ERR_CERT_AUTHORITY_INVALID"):
            warned.goto(link)
        press(warned, "Advanced")
        warned.get_by_role("link", name="Proceed to").click()
        expect(warned.get_by_label("Pairing code")).to_have_value(PairingLink.parse(link).code)
        page.goto(HTTP)
        expect(page).to_have_url(f"{HTTP}/help")
        page.goto(f"{HTTP}/pair")
        expect(page).to_have_url(f"{HTTP}/help")
        expect(page.get_by_role("link", name="Open the box")).to_have_attribute("href", f"{HTTPS}/")
        with page.expect_download() as download:
            page.get_by_role("link", name="Download authority.crt").click()
        download.value.save_as(home / "authority.crt")
    store = home / ".pki" / "nssdb"
    store.mkdir(parents=True)
    adding = ["-A", "-t", "C,,", "-n", "lmsp", "-i", home / "authority.crt"]
    subprocess.run(["certutil", "-d", f"sql:{store}", *adding], check=True)


def test_a_phone_trusts_the_box_pairs_and_loses_nothing_when_it_restarts(lan, box, tmp_path):
    latest_link(box)
    [link] = scan(box.log, dark_terminal=True)
    with lan.host(PHONE).entered():
        install_authority(link, tmp_path)
        trusting = chromium(env=os.environ | {"HOME": str(tmp_path)})
        with trusting as browser, new_page(browser, **browsing.PHONE) as page:
            pair(page, link)
            assert page.url == f"{HTTPS}/"
            chat_through_a_restart(page, box)
            run_the_box(page)


def letters(text):
    """Markdown's marks show in a draft and not in the end."""
    return "".join(filter(str.isalpha, text))


def chat_through_a_restart(page, box):
    turn = send(page, QUESTION)
    answer = turn.locator(".answer")
    await_first_words(turn)
    box.kill()
    expect(page.get_by_text("The box does not answer")).to_be_visible()
    before = letters(answer.inner_text())
    # The end is drawn from the whole response, so only the last draft can show a gap or a repeat.
    answer.evaluate("""(answer) => new MutationObserver(() => {
        if (document.querySelector(".working")) window.draft = answer.innerText;
    }).observe(answer, { childList: true, subtree: true })""")
    box.start()
    whole = finished(turn).inner_text()
    expect(page.get_by_text("The box does not answer")).to_be_hidden()
    draft = letters(page.evaluate("window.draft"))
    assert len(before) < len(draft)
    assert draft.startswith(before)
    assert letters(whole).startswith(draft)

    page.reload()
    expect(answer).to_have_text(whole, use_inner_text=True)


def run_the_box(page):
    visit(page, "Connect an application")
    assert copied(page, "Copy: OpenAI") == f"{HTTPS}/v1"
    expect(page.get_by_text("This box signs its own certificate")).to_be_visible()
    visit(page, "Models and load")
    expect(page.get_by_text("open to the local network")).to_be_visible()
    expect(page.get_by_text("Runs on ")).to_be_visible()
    visit(page, "Devices")
    press(page, "Show a code")
    assert copied(page, "Copy: Link").startswith(f"{HTTPS}/pair#code=")
    expect(page.get_by_text("works only on the box itself")).to_be_hidden()
