"""The page's files, without a browser."""

import re
from urllib.parse import urljoin

import pytest

from tests.support.lmsp import problem

HTML = {"Accept": "text/html,*/*;q=0.8"}
REFERENCE = re.compile(
    r'(?:href=|src=|^import .* from |url\()"((?:static|\.\.?)/[^"]+)"', re.MULTILINE
)


@pytest.mark.parametrize("method", ["GET", "HEAD"])
def test_the_root_is_a_plain_200_for_all_but_a_browser(scripted, method):
    plain = scripted.http().request(method, "/")
    assert (plain.status_code, plain.headers["Content-Type"]) == (200, "text/plain")
    page = scripted.http().request(method, "/", headers=HTML)
    assert (page.status_code, page.headers["Content-Type"]) == (200, "text/html; charset=utf-8")
    assert plain.headers["Vary"] == page.headers["Vary"] == "Accept"


def test_all_that_the_pages_load_comes_without_a_token_and_under_the_policy(scripted):
    client, waiting, seen = scripted.http(), {"/", "/pair", "/help"}, set()
    while waiting:
        seen.add(path := waiting.pop())
        reply = client.get(path, headers=HTML)
        assert reply.status_code == 200, path
        policy = reply.headers["Content-Security-Policy"]
        assert policy.startswith("default-src 'none'")
        assert not re.search(r"unsafe|\*|:", policy)
        waiting |= {urljoin(path, name) for name in REFERENCE.findall(reply.text)} - seen
    assert {"/static/styles/base.css", "/static/vendor/dompurify/purify.es.mjs"} <= seen


def test_a_browser_asks_again_for_a_file_and_gets_it_only_if_it_differs(scripted):
    client = scripted.http()
    first = client.get("/static/app.js")
    assert first.headers["Cache-Control"] == "no-cache"
    same = {"If-None-Match": first.headers["ETag"]}
    assert client.get("/static/app.js", headers=same).status_code == 304
    assert client.get("/static/pair.js", headers=same).status_code == 200


@pytest.mark.parametrize(
    "name", ["%2e%2e/__init__.py", "%2e%2e/index.html", "%00", "x" * 300, "ui"]
)
def test_nothing_but_the_page_s_files_is_served(scripted, name):
    problem(scripted.http().get(f"/static/{name}"), 404, "not_found")
