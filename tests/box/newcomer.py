"""What a new owner does once the log shows a code."""

import json
import re
import subprocess

import httpx2
import openai

from tests.support.service import events, text_in, wait_until

QUESTION = "What is the capital of France?"


def pair_from(log, url):
    code = re.findall(r"Pairing code: (\S+)", log)[-1]
    body = json.dumps({"code": code, "device_name": "newcomer"})
    command = ["curl", "--silent", "--fail", "--noproxy", "*", f"{url}/lmsp/v1/pair", "-d", body]
    return json.loads(subprocess.check_output(command))


def streams_on_both_interfaces(url, token):
    with openai.OpenAI(base_url=f"{url}/v1", api_key=token, max_retries=0) as client:
        [model] = wait_until(lambda: [each.id for each in client.models.list()], "a model")
        chunks = client.chat.completions.create(
            model=model,
            messages=[{"role": "user", "content": QUESTION}],
            max_tokens=12,
            temperature=0,
            stream=True,
        )
        assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    request = {"model": model, "input": QUESTION, "stream": True, "max_output_tokens": 12}
    with httpx2.stream(
        "POST",
        f"{url}/lmsp/v1/responses",
        json=request | {"temperature": 0},
        headers={"Authorization": f"Bearer {token}"},
        timeout=120,
        trust_env=False,
    ) as reply:
        assert reply.status_code == 200, reply.read()
        assert "Paris" in text_in(events(reply))
