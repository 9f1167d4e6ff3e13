"""`chat` in a pipe and at a terminal, and `tasks`."""

import json
import os
import pty
import re
import select
import signal
import subprocess

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from appliance.cli.wrapping import Wrapper
from tests.support.laptop import link_of
from tests.support.scripted import MODEL, script
from tests.support.service import LMSP, wait_until


@pytest.fixture
def paired(lmsp, scripted):
    lmsp("connect", link_of(scripted))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_piped_text_follows_the_prompt(lmsp, paired, encoding):
    answered = lmsp("chat", "Sum", "up:", stdin="één\r\ntwee\r\n".encode(encoding))
    assert (answered.out, answered.err) == ("Sum up:\n\néén\ntwee\n", "")


def test_a_pipe_gets_the_answer_alone_and_no_escapes(lmsp, paired):
    prompt = script({"reasoning": "hm"}, "[b]a\x1b", "[2Jb")
    assert lmsp("chat", "-m", MODEL, prompt).out == "[b]a�[2Jb\n"


def test_the_options_reach_the_model(lmsp, paired):
    options = "--system", "Be brief.", "--temperature", "0.5", "--max-tokens", "7"
    seen = json.loads(lmsp("chat", "-m", MODEL, *options, script({"show": "request"})).out)
    assert (seen["temperature"], seen["max_output_tokens"]) == (0.5, 7)
    assert "Be brief." in json.dumps(seen)


@pytest.mark.parametrize(
    ("arguments", "stdin", "cause"),
    [
        ((), b" \n", "Give a prompt"),
        ((), b"\x89PNG\xff", "not text"),
        (("caf\udce9",), b"", "UTF-8"),
        (("-m", "absent", "Hi"), b"", "absent"),
        (("--max-tokens", "0", "Hi"), b"", "max_output_tokens"),
    ],
)
def test_bad_input_names_its_cause(lmsp, paired, arguments, stdin, cause):
    assert cause in lmsp("chat", *arguments, stdin=stdin, status=1).err


def test_an_answer_that_fails_keeps_its_text_and_sets_the_status(lmsp, paired):
    failed = lmsp("chat", script("So far", {"fail": "invalid_output"}), status=1)
    assert (failed.out, failed.err) == ("So far\n", "The script said to fail.\n")


def test_a_service_without_resuming_or_storing_gets_a_plain_stream(lmsp, stand_in):
    service = stand_in().remembered()
    service.description["capabilities"] = {"streaming": True, "tasks": True}
    response = {"id": "r", "model": "m", "status": "completed", "output_text": "Yes"}
    last = {"type": "response.completed", "response": response | {"created_at": 0}}
    body = f"data: {json.dumps(last)}\n\n".encode()
    service.replies["POST /x/responses"] = 200, {"Content-Type": "text/event-stream"}, body
    assert lmsp("chat", "-m", "m", "Hi").out == "Yes\n"


def test_tasks_are_submitted_listed_followed_cancelled_and_erased(lmsp, paired):
    short = lmsp("tasks", "submit", "Hello there").out.strip()
    long = lmsp("tasks", "submit", script({"sleep": 600})).out.strip()
    assert lmsp("tasks", "follow", short).out == "Hello there\n"
    lmsp("tasks", "cancel", long)
    assert "cancelled" in lmsp("tasks", "follow", long, status=1).err
    rows = [line.split() for line in lmsp("tasks").out.splitlines()[1:]]
    assert [(row[0], row[3]) for row in rows] == [(long, "cancelled"), (short, "completed")]
    assert len(json.loads(lmsp("tasks", "list", "--json", "--limit", "1").out)) == 1
    lmsp("tasks", "rm", short)
    assert short not in lmsp("tasks", "list").out
    lmsp("tasks", "rm", long)


def test_erasing_a_task_erases_its_stored_answer(lmsp, scripted, monkeypatch):
    monkeypatch.setenv("LMSP_TOKEN", token := scripted.token())
    monkeypatch.setenv("LMSP_URL", scripted.url)
    task_id = lmsp("tasks", "submit", "-m", "plain", "Private").out.strip()
    lmsp("tasks", "follow", task_id)
    answer = f"/lmsp/v1/responses/{task_id.replace('task_', 'resp_')}"
    assert scripted.http(token).get(answer).status_code == 200
    lmsp("tasks", "rm", task_id)
    assert scripted.http(token).get(answer).status_code == 404


def wrapped(pieces, width):
    wrapper = Wrapper(width)
    return "".join(map(wrapper.feed, pieces)) + wrapper.flush()


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.text("ab ", max_size=6).map(lambda text: text + " ") | st.just("\n")))
def test_prose_is_broken_between_words_however_it_is_cut(pieces):
    text = "".join(pieces)
    shown = wrapped(pieces, 10)
    assert shown == wrapped(text, 10)
    assert shown.split() == text.split()
    assert all(len(line.rstrip()) <= 10 or " " not in line.strip() for line in shown.split("\n"))


def test_code_is_not_wrapped_and_text_without_spaces_is_not_held_back():
    code = "```py\n    print(1, 2, 3, 4)\n```\n"
    assert wrapped([code, "one two three"], 10) == code + "one two\nthree"
    assert Wrapper(80).feed("雨" * 13) == "雨" * 13


class Terminal:
    def __init__(self, service, *arguments):
        self._screen, seat = pty.openpty()
        self.process = subprocess.Popen(
            [*LMSP, *arguments],
            env=service.env | {"TERM": "xterm"},
            stdin=seat,
            stdout=seat,
            stderr=seat,
            # A test run in the background passes on that it ignores Ctrl-C.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        os.close(seat)
        self._unread = b""

    def type(self, text):
        os.write(self._screen, text.encode())

    def until(self, wanted):
        """What is shown up to `wanted`, without colours."""
        while wanted.encode() not in self._unread:
            assert select.select([self._screen], [], [], 60)[0], self._unread
            self._unread += os.read(self._screen, 65536)
        shown, _, self._unread = self._unread.partition(wanted.encode())
        return re.sub(r"\x1b\[[0-9;?]*\w", "", shown.decode())

    def say(self, text):
        self.type(text + "\r")
        return self.until(">>> ")


@pytest.mark.slow
def test_a_conversation_at_a_terminal(scripted):
    terminal = Terminal(scripted, "chat", "-m", MODEL)
    show = script({"show": "request"})
    try:
        assert "/help" in terminal.until(">>> ")
        assert "Pondering\r\n\r\nSure" in terminal.say(script({"reasoning": "Pondering"}, "Sure"))
        terminal.say('"""two\rlines"""')

        terminal.type(script("end", "less ", {"sleep": 600}) + "\r")
        terminal.until("endless")
        terminal.process.send_signal(signal.SIGINT)
        terminal.until(">>> ")
        owner = scripted.owner()
        wait_until(lambda: owner.get("/lmsp/v1/tasks").json()["data"][0]["status"] == "cancelled")

        assert "not found" in terminal.say("/model absent")
        history = terminal.say(show)
        assert '"Sure"' in history
        assert '"two\\nlines"' in history
        assert "less" not in history
        terminal.say("/new")
        assert "Sure" not in terminal.say(show)
        terminal.type("\x04")
        assert terminal.process.wait(30) == 0
    finally:
        terminal.process.kill()
