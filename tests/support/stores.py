"""Filling and reading a store without a service."""

from appliance.protocol.base import new_id, now
from appliance.protocol.items import Message
from appliance.protocol.requests import ResponseRequest
from appliance.protocol.responses import Response
from appliance.store.turns import Turn


def turn(text, parent=None):
    output = [Message(role="assistant", content=text.upper())]
    return Turn(
        request=ResponseRequest(model="m", input=text, previous_response_id=parent),
        response=Response(
            id=new_id("resp"), model="m", status="completed", created_at=now(), output=output
        ),
    )


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def size(folder):
    return sum(map(len, snapshot(folder).values()))
