import subprocess
import sys

import jsonschema_rs
import pytest
from openapi_spec_validator import validate

from appliance.protocol.errors import STATUS_BY_CODE
from tests.support.lmsp import API, follow, submit
from tests.support.scripted import script
from tests.support.service import Service

# Ids that name nothing, and rules that span two fields, rightly refuse data that fits the schema.
# Revoking the caller would end the run.
SCHEMATHESIS = """
hooks = "hooks.py"
generation = {deterministic = true, max-examples = 25}
[checks]
positive_data_acceptance.expected-statuses = ["2xx", "400", "401", "403", "404", "409", "429"]
[[operations]]
include-operation-id = "revoke_own_device"
enabled = false
"""
# Random text names no model, and would never get past the catalog.
HOOKS = """
import schemathesis

@schemathesis.hook
def before_call(context, case, kwargs):
    request = case.body.get("request", case.body) if isinstance(case.body, dict) else None
    if isinstance(request, dict) and isinstance(request.get("model"), str):
        if len(request["model"]) < 100:
            request["model"] = "scripted"
"""


@pytest.fixture(scope="module")
def document(scripted):
    return scripted.http().get(f"{API}/openapi.json").json()


def test_the_document_is_valid_and_names_every_problem(document):
    validate(document)
    codes = document["components"]["schemas"]["ProblemDetails"]["properties"]["code"]["enum"]
    assert set(codes) == set(STATUS_BY_CODE)


def test_real_events_fit_the_document(scripted, document):
    admin = scripted.device(admin=True)
    steps = script({"reasoning": "r"}, "text", {"call": "f", "arguments": {}})
    pull = admin.post(f"{API}/tasks", json={"kind": "pull", "request": {"model": "a/missing"}})
    events = [
        event
        for task in (submit(admin, steps), pull.json()["id"])
        for _, event in follow(admin, task)
    ]
    validator = jsonschema_rs.validator_for(document | {"$ref": "#/components/schemas/Event"})
    assert len({event["type"] for event in events}) == 7
    for event in events:
        validator.validate(event)
    assert not validator.is_valid({"type": "response.output_text.delta"})


@pytest.mark.slow
def test_schemathesis_finds_no_mismatch_and_no_500(tmp_path):
    (tmp_path / "schemathesis.toml").write_text(SCHEMATHESIS)
    (tmp_path / "hooks.py").write_text(HOOKS)
    with Service(tmp_path, scripted=True) as service:
        service.token("so that no new code is shown")
        header = f"Authorization: Bearer {service.token(admin=True)}"
        command = ["run", f"{service.url}{API}/openapi.json", "--checks", "all", "--header", header]
        done = subprocess.run(
            [sys.executable, "-c", "from schemathesis.cli import schemathesis as s; s()", *command],
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        assert "internal error" not in service.log
        for reached in ("responses status=200", "tasks status=202", "events status=200"):
            assert reached in service.log
