"""What a person does from another host, with curl."""

import json
import re

from appliance.protocol.pairing import PairingLink
from tests.support.service import wait_until

BOX, PHONE = "192.168.77.2", "192.168.77.3"
HTTP, HTTPS = f"http://{BOX}:17832", f"https://{BOX}:17833"
DESCRIPTION = "/.well-known/lmsp.json"


def curl(host, url, *options, token=None):
    """The status, which is 0 if curl failed, and the body, parsed if it is JSON."""
    bearer = ("-H", f"Authorization: Bearer {token}") if token else ()
    command = ("curl", "-sg", "--noproxy", "*", "-m", "20", "-w", "\n%{http_code}")
    done = host.run(*command, *bearer, *options, url)
    body, _, status = done.stdout.rpartition("\n")
    return 0 if done.returncode else int(status), json.loads(body) if body.startswith("{") else body


def trust(host, folder, base=HTTP):
    """Fetch the authority, and return its file."""
    file = folder / "authority.crt"
    assert curl(host, f"{base}/authority.crt", "-o", file)[0] == 200
    return file


def latest_link(service):
    return PairingLink.parse(wait_until(lambda: re.findall(r"Link: (\S+)", service.log))[-1])


def network_status(service):
    with service.owner() as owner:
        return owner.get("/lmsp/v1/status").json()["network"]


def urls_in(description):
    interfaces = [interface["url"] for interface in description["interfaces"]]
    return [*interfaces, description["openapi"], description["authentication"]["pairing_url"]]
