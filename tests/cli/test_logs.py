import subprocess
import sys

import pytest

FAULTS = """
import asyncio, sys
from appliance.cli.logs import start_logging
from appliance.protocol.responses import Usage

async def fail(prompt):
    raise ValueError(prompt)

async def main(prompt):
    asyncio.create_task(fail(prompt))
    asyncio.get_running_loop().call_soon(int, prompt)
    Usage.model_construct(input_tokens=prompt).model_dump()
    await asyncio.sleep(0)

start_logging(sys.argv[1])
asyncio.run(main(sys.argv[2]))
"""


@pytest.mark.parametrize("log_format", ["text", "json"])
def test_what_libraries_log_about_a_fault_quotes_no_prompt(log_format):
    command = [sys.executable, "-c", FAULTS, log_format, "a prompt-7f3a question"]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert (len(log.splitlines()), log.count("ValueError")) == (3, 2)
    assert "prompt-7f3a" not in log
