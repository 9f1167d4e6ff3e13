"""What the log shows while no device is paired."""

import logging

from appliance.config import Settings
from appliance.core.pairing import Code
from appliance.network import qr
from appliance.network.network import Network

log = logging.getLogger(__name__)

_FIRST_REQUEST = """\
To pair from this machine and ask a first question, paste:

  TOKEN=$(curl -s {base}/lmsp/v1/pair -d '{{"code": "{code}", "device_name": "first"}}' | cut -d'"' -f4)
  MODEL=$(curl -s {base}/lmsp/v1/models -H "Authorization: Bearer $TOKEN" | sed 's/{{"id":"/\\n/g' | grep -m1 '"chat":true' | cut -d'"' -f1)
  curl {base}/v1/chat/completions -H "Authorization: Bearer $TOKEN" -d '{{"model": "'"$MODEL"'", "messages": [{{"role": "user", "content": "Why is the sky blue?"}}], "max_tokens": 80}}'
"""  # noqa: E501 - a command that is cut into lines does not paste well from every log viewer


def show_code(settings: Settings, network: Network, code: Code) -> None:
    link = str(network.pairing_link(code.text))
    if settings.log_format == "json":
        facts = {"code": code.text, "link": link, "notes": network.notes()}
        log.info("pairing code", extra={"facts": facts})
        return
    lines = [
        "",
        "No device is paired yet. This code admits the first one, as an admin.",
        "",
        qr.render(link),
        "",
        f"  Pairing code: {code.text}   (works once, until {code.expires_at:%H:%M} UTC)",
        f"  Link: {link}",
        *(f"  {note}" for note in network.notes()),
        "",
        _FIRST_REQUEST.format(base=f"http://127.0.0.1:{settings.port}", code=code.text),
    ]
    print("\n".join(lines), flush=True)
