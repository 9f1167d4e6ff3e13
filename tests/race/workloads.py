"""The ten workloads. Each returns seconds, and lower is better."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from statistics import median

import jsonschema_rs

from tests.race.client import chat

# A small model may stop after a few words, which says little about its speed.
ENOUGH_TOKENS = 200
QUESTIONS = (
    "What is the main topic of the text?",
    "Name one rule that the text states.",
    "Who would find this text useful?",
    "Suggest a title for the text.",
)
RECORD = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 40},
        "age": {"type": "integer", "minimum": 0, "maximum": 130},
        "city": {"type": "string", "maxLength": 40},
        "occupation": {"type": "string", "maxLength": 40},
        "married": {"type": "boolean"},
    },
    "required": ["name", "age", "city", "occupation", "married"],
    "additionalProperties": False,
}
PEOPLE = (
    "Maria Lopez is 34, married, and works as a nurse in Seville.",
    "Tom Becker, a single carpenter of 51, lives in Hamburg.",
    "Aiko Tanaka is a married teacher from Osaka, and is 28 years old.",
)


@dataclass(frozen=True)
class Workload:
    key: str
    title: str
    measure: str
    target: float
    """How many times faster than the best peer the appliance aims to be."""
    run: object


def together(server, conversations, max_tokens):
    with ThreadPoolExecutor(len(conversations)) as pool:
        answers = list(pool.map(lambda each: chat(server, each, max_tokens), conversations))
    seconds = max(answer.done for answer in answers) - min(answer.sent for answer in answers)
    return seconds, answers


def chats(count):
    def run(server, inputs):
        seconds = tokens = 0
        while tokens < ENOUGH_TOKENS:
            took, answers = together(server, [inputs.story() for _ in range(count)], 128)
            seconds += took
            tokens += sum(answer.tokens for answer in answers)
        return 100 * seconds / tokens

    return run


def deep_chat(server, inputs):
    task = "Leave that text aside, and write a long story, of at least 500 words, about a voyage."
    messages = inputs.opening(f"{inputs.prose(1650)}\n\n{task}")
    seconds = tokens = 0
    while tokens < ENOUGH_TOKENS:
        answer = chat(server, messages, 128)
        seconds += answer.done - answer.first
        tokens += answer.tokens - 1
    return 100 * seconds / tokens


def one_document(server, inputs):
    (document,) = inputs.opening(inputs.prose(1100))
    asked = [[document | {"content": f"{document['content']}\n\n{q}"}] for q in QUESTIONS]
    return together(server, asked, 32)[0]


def overtaking(server, inputs):
    long = inputs.opening(f"{inputs.prose(1700)}\n\n{QUESTIONS[0]}")
    short = inputs.opening("What is the capital of France?")
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(chat, server, long, 1)
        time.sleep(inputs.chance.uniform(0.2, 0.5) * min(inputs.scale, 1))
        answer = chat(server, short, 4)
        reading.result()
    return answer.first_token


def record(server, inputs):
    shape = {"type": "json_schema", "json_schema": {"name": "person", "schema": RECORD}}
    seconds = 0
    for person in PEOPLE:
        messages = inputs.opening(f"Give this person's details as JSON. {person}")
        answer = chat(server, messages, 200, temperature=0, response_format=shape)
        jsonschema_rs.validate(RECORD, json.loads(answer.text))
        seconds += answer.done - answer.sent
    return seconds / len(PEOPLE)


def rewriting(server, inputs):
    seconds = tokens = 0
    for _ in range(4):
        code, name = inputs.code()
        task = f"Rewrite this code with `{name}` renamed to `value`. Reply with the whole code."
        messages = inputs.opening(f"{task}\n\n```python\n{code}\n```")
        answer = chat(server, messages, 128)
        seconds += answer.done - answer.first
        tokens += answer.tokens - 1
    return 100 * seconds / max(tokens, 1)


def converse(server, messages, question):
    """Add a turn to the conversation, and return the wait for its first token."""
    if question:
        messages.append({"role": "user", "content": question})
    answer = chat(server, messages, 16)
    messages.append({"role": "assistant", "content": answer.text})
    return answer.first_token


def taking_turns(server, inputs):
    conversations = [inputs.opening(f"{inputs.prose(200)}\n\n{QUESTIONS[0]}") for _ in range(6)]
    for messages in conversations:
        converse(server, messages, None)
    return median(converse(server, messages, QUESTIONS[1]) for messages in conversations)


def after_restart(server, inputs):
    messages = inputs.opening(f"{inputs.prose(800)}\n\n{QUESTIONS[0]}")
    converse(server, messages, None)
    server.restart()
    return converse(server, messages, QUESTIONS[1])


WORKLOADS = (
    Workload("one", "one chat", "per 100 tokens", 0.97, chats(1)),
    Workload("deep", "one chat, 2,000 tokens deep", "per 100 tokens", 1.0, deep_chat),
    Workload("two", "two chats at once", "per 100 tokens", 1.3, chats(2)),
    Workload("eight", "eight chats at once", "per 100 tokens", 1.15, chats(8)),
    Workload("document", "four questions on one new document", "all answered", 1.8, one_document),
    Workload("overtake", "a short question behind a long prompt", "first token", 4, overtaking),
    Workload("record", "one record under a JSON schema", "whole answer", 1.5, record),
    Workload("rewrite", "rewriting code given in the prompt", "per 100 tokens", 1.5, rewriting),
    Workload("turns", "six conversations taking turns", "first token", 1.0, taking_turns),
    Workload("restart", "a follow-up after a restart", "first token", 20, after_restart),
)
