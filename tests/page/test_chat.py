"""Conversations, with the scripted backend."""

import pytest
from playwright.sync_api import expect

from tests.page.browsing import (
    ask,
    button,
    client_of,
    copied,
    finished,
    history_in,
    press,
    send,
    tasks_of,
    visit,
)
from tests.support.lmsp import submit
from tests.support.scripted import counted, script

pytestmark = pytest.mark.slow

SHOW = script({"show": "request"})
STALL = {"sleep": 600}


def test_markdown_shows_while_it_streams_and_reasoning_is_folded(chat):
    steps = {"reasoning": "Let me *see*."}, "A **bold** plan:\n\n```py\nif a < b:\n    pass", STALL
    turn = send(chat, script(*steps))
    expect(turn.locator(".answer strong")).to_have_text("bold")
    assert copied(turn, "Copy the code") == "if a < b:\n    pass"
    thought = turn.locator(".reasoning em")
    expect(thought).to_be_hidden()
    turn.get_by_text("Reasoning", exact=True).click()
    expect(thought).to_be_visible()
    press(chat, "Stop")
    finished(turn)
    expect(thought).to_be_visible()


def test_a_stopped_answer_stays_and_the_next_turn_knows_it(chat, scripted):
    ask(chat, "first")
    stalling = script("half", STALL)
    turn = send(chat, stalling)
    expect(turn.locator(".answer")).to_have_text("half")
    press(chat, "Stop")
    expect(turn).to_contain_text("Stopped")
    assert tasks_of(client_of(chat, scripted))[0]["status"] == "cancelled"
    ask(chat, script({"fail": "template_error"}))

    chat.reload()
    expect(chat.locator(".answer")).to_have_text(["first", "half", ""])
    assert history_in(ask(chat, SHOW)) == [
        ("user", "first"),
        ("assistant", "first"),
        ("user", stalling),
        ("assistant", "half"),
        ("user", SHOW),
    ]


def test_a_failure_shows_its_reason_and_asking_again_takes_its_place(chat, scripted):
    turn = send(chat, script({"fail": "context_length_exceeded"}))
    expect(turn.locator(".fault")).to_have_text("The script said to fail.")
    client = client_of(chat, scripted)
    with chat.expect_response(lambda reply: reply.request.method == "POST") as asked:
        press(turn, "Leave out the oldest messages")
    assert asked.value.request.post_data_json["request"]["truncation"] == "auto"
    chat.reload()
    expect(chat.get_by_role("article")).to_have_count(1)
    expect(chat.locator("#conversations a")).to_have_count(1)
    assert len(tasks_of(client)) == 2

    press(chat, "Delete this conversation")
    press(chat, "Delete")
    expect(chat.locator("#conversations a")).to_have_count(0)
    assert tasks_of(client) == []


@pytest.mark.parametrize("before", [[], ["half"]], ids=["at once", "in mid-answer"])
def test_a_task_that_has_to_wait_says_why(chat, before):
    turn = send(chat, script(*before, {"fail": "backend_unavailable"}))
    expect(turn).to_contain_text("Waiting: The script said to fail.")
    press(chat, "Stop")
    expect(turn).to_contain_text("Stopped")


def test_earlier_conversations_come_from_the_box_and_keep_their_model(chat, scripted):
    ask(chat, "about cats")
    ask(chat, "and kittens")
    client = client_of(chat, scripted)
    for _ in range(100):
        submit(client, "a task of another program")
    visit(chat, "New chat")
    expect(chat.get_by_role("article")).to_have_count(0)
    chat.get_by_label("Model", exact=True).select_option("plain")
    ask(chat, "about dogs")
    assert tasks_of(client)[0]["model"] == "plain"

    chat.reload()
    titles = chat.locator("#conversations a")
    expect(titles).to_have_text(["about dogs"])
    press(chat, "Show older")
    expect(titles).to_have_text(["about dogs", "about cats"])
    visit(chat, "about cats")
    expect(chat.locator(".answer")).to_have_text(["about cats", "and kittens"])
    expect(chat.get_by_label("Model", exact=True)).to_have_value("scripted")


def test_a_reload_and_a_locked_phone_miss_and_repeat_nothing(chat):
    turn = send(chat, script({"count": 60}, STALL, pause=0.03))
    expect(turn.locator(".answer")).to_contain_text("2 3")
    chat.reload()
    expect(turn.locator(".answer")).to_contain_text("2 3")
    with chat.expect_request(lambda r: "/events" in r.url and not r.url.endswith("after=0")):
        chat.context.set_offline(True)
        chat.evaluate("document.dispatchEvent(new Event('visibilitychange'))")
        expect(chat.get_by_text("The box does not answer")).to_be_visible()
        chat.context.set_offline(False)
    expect(chat.get_by_text("The box does not answer")).to_be_hidden()
    expect(turn.locator(".answer")).to_have_text(counted(60))
    press(chat, "Stop")


def test_a_draft_outlives_a_reload_and_a_lost_receipt_asks_only_once(chat, scripted):
    message = chat.get_by_label("Message", exact=True)
    message.fill("only once")
    chat.reload()
    expect(message).to_have_value("only once")

    def lose_the_receipt(route):
        route.fetch()
        route.abort()

    chat.route("**/lmsp/v1/tasks", lose_the_receipt, times=1)
    press(chat, "Send")
    expect(chat.locator(".answer")).to_have_text(["only once"])
    expect(message).to_be_empty()
    assert len(tasks_of(client_of(chat, scripted))) == 1


def test_a_growing_answer_is_followed_unless_the_reader_scrolled_up(chat):
    turn = send(chat, script("line\n\n" * 60, *["more\n\n"] * 400, "end", pause=0.05))
    lines = turn.locator(".answer p")
    expect(turn.get_by_text("Answering")).to_be_in_viewport()
    expect(lines.nth(62)).to_be_attached()
    expect(lines.first).not_to_be_in_viewport()
    lines.first.evaluate("line => line.scrollIntoView()")
    expect(lines.nth(lines.count() + 10)).to_be_attached()
    expect(lines.first).to_be_in_viewport()
    press(chat, "Stop")
    expect(button(chat, "Send")).to_be_visible()
