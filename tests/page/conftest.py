from contextlib import ExitStack

import pytest

from tests.page.browsing import chromium, new_page, pair, pairing_link
from tests.support.service import Service


# Playwright's event loop would be in the way of other folders' tests, so it ends with each module.
@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def open_page(browser):
    with ExitStack() as pages:
        yield lambda **options: pages.enter_context(new_page(browser, **options))


@pytest.fixture
def paired(open_page):
    def paired(service, role="user", name="Test browser", **options):
        page = open_page(**options)
        pair(page, pairing_link(service, role), name)
        return page

    return paired


@pytest.fixture
def chat(paired, scripted):
    """A user's page, with the scripted model chosen."""
    page = paired(scripted)
    page.get_by_label("Model", exact=True).select_option("scripted")
    return page


@pytest.fixture
def own_box(tmp_path):
    """A scripted service that the test may restart and change."""
    with Service(tmp_path, scripted=True) as service:
        yield service
