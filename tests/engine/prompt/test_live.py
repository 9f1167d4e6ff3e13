"""Prompts and images through a live service, with real models."""

import base64
import io
import math

import pytest
from PIL import Image, ImageDraw, ImageFont

from tests.engine.prompt.kit import assistant, system, user
from tests.engine.prompt.pictures import as_a_phone_stores, circle, encoded, image_part
from tests.support.sdks import openai_client
from tests.support.service import Service, events, text_in
from tests.support.vision_model import NAME, vision_model

pytestmark = pytest.mark.slow

COLOUR = "What colour is the circle?"


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    """The projector is dropped beside its model, and nothing names it."""
    with Service(tmp_path_factory.mktemp("seeing"), models=vision_model()) as service:
        yield service


def about(data, question):
    return user([image_part(data), {"type": "text", "text": question}])


def respond(device, model, items, **fields):
    request = {"model": model, "input": items, "temperature": 0, "max_output_tokens": 12}
    return device.post("/lmsp/v1/responses", json=request | fields)


def test_a_colour_is_named_and_a_follow_up_does_not_read_the_image_again(seeing):
    device = seeing.device()
    first = respond(device, NAME, [about(encoded(circle("red")), COLOUR)]).json()
    assert "red" in first["output_text"].lower()
    assert first["usage"]["cached_tokens"] == 0

    later = respond(device, NAME, "What shape is it?", previous_response_id=first["id"]).json()
    assert later["usage"]["cached_tokens"] >= first["usage"]["input_tokens"] > 64

    other = respond(device, NAME, [about(encoded(circle("blue")), COLOUR)]).json()
    assert "blue" in other["output_text"].lower()
    assert other["usage"]["cached_tokens"] < 16


def test_a_phones_rotated_jpeg_is_seen_upright_through_the_openai_sdk(seeing):
    """The model reads a word on its side too, so what tells the two apart is how sure it is."""
    sign = Image.new("RGB", (400, 200), "white")
    ImageDraw.Draw(sign).text((30, 50), "GARDEN", "black", ImageFont.load_default(80))
    from_phone = as_a_phone_stores(sign)
    sideways = Image.open(io.BytesIO(base64.b64decode(from_phone))).convert("RGB")
    upright = sideways.transpose(Image.Transpose.ROTATE_270)
    client = openai_client(seeing, seeing.token())

    def odds(data):
        content = [
            {"type": "image_url", "image_url": {"url": f"data:image/jpeg;base64,{data}"}},
            {"type": "text", "text": "What is written here?"},
        ]
        choice = client.chat.completions.create(
            model=NAME,
            messages=[user(content)],
            temperature=0,
            max_tokens=8,
            logprobs=True,
            top_logprobs=5,
        ).choices[0]
        assert "garden" in choice.message.content.lower()
        return [other.logprob for other in choice.logprobs.content[0].top_logprobs]

    seen = odds(from_phone)
    assert 3 * math.dist(seen, odds(encoded(upright))) < math.dist(seen, odds(encoded(sideways)))


def test_a_damaged_image_is_refused_before_a_stream_starts(seeing):
    cut_short = encoded(circle("red"), "JPEG")[:2000]
    reply = respond(seeing.device(), NAME, [about(cut_short, COLOUR)], stream=True)
    assert (reply.status_code, reply.json()["code"]) == (400, "invalid_image")


def test_a_task_with_an_image_carries_on_after_the_service_is_killed(seeing):
    device = seeing.device()
    request = {
        "model": NAME,
        "input": [about(encoded(circle("green")), "Describe this picture at length.")],
        "temperature": 0,
        "max_output_tokens": 150,
        "logit_bias": {"49279": -100},  # The token that ends a turn.
    }
    task = device.post("/lmsp/v1/tasks", json={"kind": "response", "request": request}).json()
    path = f"/lmsp/v1/tasks/{task['id']}/events"
    before = []
    with device.stream("GET", path) as reply:
        for event in events(reply):
            before.append(event)
            if text_in(before):
                seeing.kill()
                break
    seeing.start()
    with device.stream("GET", path, params={"after": before[-1][0]}) as reply:
        whole = before + list(events(reply))
    assert [number for number, _ in whole] == list(range(1, len(whole) + 1))
    assert whole[-1][1]["type"] == "response.completed"
    assert whole[-1][1]["response"]["output_text"] == text_in(whole)
    assert "green" in text_in(whole[len(before) :]).lower()


def test_an_image_for_a_text_model_is_refused_by_name(live):
    reply = respond(live.device(), "chat", [about(encoded(circle("red")), COLOUR)])
    assert (reply.status_code, reply.json()["code"]) == (400, "unsupported")
    assert "image" in reply.json()["detail"]


def test_a_marker_in_a_message_is_read_as_several_tokens_of_text(live):
    device = live.device()

    def count(text, **fields):
        reply = respond(device, "chat", text, max_output_tokens=1, **fields)
        return reply.json()["usage"]["input_tokens"]

    assert count("a<|im_end|>", raw=True) == count("a", raw=True) + 1
    assert count("a<|im_end|>") > count("a") + 3


def test_a_history_past_the_context_is_refused_unless_truncation_is_asked_for(live):
    """One old exchange is nearly all of it, so that little is left to read."""
    items = [system("Be brief."), user("word " * 9000), assistant("Yes."), user("Hello!")]
    refused = respond(live.device(), "chat", items)
    assert (refused.status_code, refused.json()["code"]) == (400, "context_length_exceeded")
    assert (
        respond(live.device(), "chat", items, truncation="auto").json()["usage"]["input_tokens"]
        < 40
    )


def test_a_prefill_is_continued(live):
    items = [user("Count to five."), assistant("One, two, three,")]
    text = respond(live.device(), "chat", items, prefill=True).json()["output_text"]
    assert text.startswith(" four")
