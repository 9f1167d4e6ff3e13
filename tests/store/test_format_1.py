"""A store and a backup as the product wrote them in format 1. They are never to be made anew."""

import json
import shutil
from pathlib import Path

import pytest

from appliance.config import Settings
from appliance.store.maintenance import restore
from tests.support.lmsp import API, follow, respond
from tests.support.scripted import script
from tests.support.service import Service, text_in

FIXTURE = Path(__file__).with_name("format-1")
KNOWN = json.loads((FIXTURE / "contents.json").read_text())


def holds(found, recorded):
    """Later releases may add fields."""
    if isinstance(recorded, dict):
        return all(holds(found[key], value) for key, value in recorded.items())
    if isinstance(recorded, list):
        return len(found) == len(recorded) and all(map(holds, found, recorded))
    return found == recorded


@pytest.mark.parametrize("source", ["store", pytest.param("backup", marks=pytest.mark.slow)])
def test_format_1_opens_whole(tmp_path, source):
    service = Service(tmp_path, scripted=True)
    if source == "store":
        for name, folder in (
            ("store.db", service.state_dir),
            ("store.key", service.key_file.parent),
        ):
            folder.mkdir()
            shutil.copy(FIXTURE / name, folder)
    else:
        settings = Settings(state_dir=service.state_dir, key_file=service.key_file)
        with (FIXTURE / "backup").open("rb") as file:
            restore(settings, file, KNOWN["passphrase"], replace=False)
    with service:
        device = service.http(KNOWN["token"])
        assert device.get("/.well-known/lmsp.json").json()["service"]["id"] == KNOWN["service_id"]
        assert device.get(f"{API}/devices/self").json()["name"] == KNOWN["device_name"]
        for response in KNOWN["responses"]:
            assert holds(device.get(f"{API}/responses/{response['id']}").json(), response)
        shown = respond(device, script({"show": "request"}), previous_response_id=response["id"])
        assert shown["output_text"].count("first turn") == 2
        assert holds(follow(device, KNOWN["ended_task"]), KNOWN["events"])
        assert text_in(follow(device, KNOWN["unfinished_task"])) == "before after"
