"""Serves the page's files. The page itself calls only the public interface."""

from functools import cache
from hashlib import sha256
from pathlib import Path

from quart import Blueprint, Response, request
from werkzeug.exceptions import NotFound

from appliance.api.context import call

blueprint = Blueprint("page", __name__)

_FOLDER = Path(__file__).parent
_MEDIA_TYPES = {
    ".css": "text/css",
    ".html": "text/html",
    ".js": "text/javascript",
    ".mjs": "text/javascript",
    ".svg": "image/svg+xml",
    ".woff2": "font/woff2",
}
_POLICY = (
    "default-src 'none'",
    *(f"{kind}-src 'self'" for kind in ("script", "style", "font", "img", "connect")),
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # A string can become markup only by way of the sanitiser.
    "require-trusted-types-for 'script'",
    "trusted-types dompurify",
)
_HEADERS = {
    "Cache-Control": "no-cache",
    "Content-Security-Policy": "; ".join(_POLICY),
    "Referrer-Policy": "same-origin",
    # Looking up the host of a link in an answer would be a way out of the network too.
    "X-DNS-Prefetch-Control": "off",
}


@blueprint.get("/")
async def root() -> Response:
    if "text/html" not in request.headers.get("Accept", ""):
        # Ollama's clients take a 200 here as the sign that a server is running.
        response = Response("LMSP appliance is running\n", content_type="text/plain")
    else:
        response = _secure_page("index.html")
    response.vary.add("Accept")
    return response


@blueprint.get("/pair")
async def pair() -> Response:
    return _secure_page("pair.html")


@blueprint.get("/help")
async def certificate_help() -> Response:
    return _file("help.html")


@blueprint.get("/static/<path:name>")
async def static(name: str) -> Response:
    return _file(f"static/{name}")


def _secure_page(name: str) -> Response:
    """A page that handles a token is of no use over plain HTTP from the LAN."""
    if call().visitor.https_required:
        return Response(status=307, headers={"Location": "help"})
    return _file(name)


def _file(name: str) -> Response:
    if name not in _files():
        raise NotFound
    content, tag = _files()[name]
    if request.if_none_match.contains_weak(tag):
        response = Response(status=304, headers=_HEADERS)
        del response.headers["Content-Type"]
    else:
        media_type = _MEDIA_TYPES[Path(name).suffix]
        response = Response(content, mimetype=media_type, headers=_HEADERS)
    response.set_etag(tag)
    return response


@cache
def _files() -> dict[str, tuple[bytes, str]]:
    """The content and entity tag of each file, so that no request names a path on the disk."""
    head = (_FOLDER / "head.html").read_bytes()
    contents = {
        path.relative_to(_FOLDER).as_posix(): path.read_bytes().replace(b"<!-- head.html -->", head)
        for path in _FOLDER.rglob("*")
        if path.suffix in _MEDIA_TYPES
    }
    return {name: (content, sha256(content).hexdigest()) for name, content in contents.items()}
