"""`lmsp tasks`: work that goes on when the laptop is closed."""

from contextlib import aclosing
from typing import TYPE_CHECKING, Annotated

import typer

from appliance.cli.output import note, print_json, print_table, relative, say
from appliance.cli.prompts import (
    MaxTokens,
    ModelName,
    System,
    Temperature,
    Words,
    read_prompt,
    request_fields,
)
from appliance.cli.target import AsJson, Service, Url, run

if TYPE_CHECKING:
    from appliance.client import Client

tasks = typer.Typer(help="Submit, list, follow and cancel tasks.")

TaskId = Annotated[str, typer.Argument(metavar="ID", help="A task's id.")]
Limit = Annotated[int, typer.Option("--limit", min=1, help="How many of the newest to list.")]


@tasks.callback(invoke_without_command=True)
def _list_by_default(context: typer.Context) -> None:
    if context.invoked_subcommand is None:
        import os

        list_tasks(url=os.environ.get("LMSP_URL"))


@tasks.command()
def submit(
    words: Words = None,
    model: ModelName = None,
    system: System = None,
    temperature: Temperature = None,
    max_tokens: MaxTokens = None,
    url: Url = None,
    service: Service = None,
) -> None:
    """Ask for an answer, and print the task's id."""
    from appliance.protocol.base import validate
    from appliance.protocol.requests import ResponseRequest

    prompt = read_prompt(words)

    async def work(client: "Client") -> None:
        fields = await request_fields(client, model, system, temperature, max_tokens)
        say((await client.submit(validate(ResponseRequest, fields | {"input": prompt}))).id)

    run(work, url, service)


@tasks.command("list")
def list_tasks(
    limit: Limit = 20, as_json: AsJson = False, url: Url = None, service: Service = None
) -> None:
    """List this device's tasks, newest first."""

    async def work(client: "Client") -> None:
        listed = []
        async with aclosing(client.tasks()) as every:
            async for task in every:
                listed.append(task)
                if len(listed) == limit:
                    break
        if as_json:
            print_json(listed)
            return
        rows = [
            [one.id, one.kind, one.model, one.status, relative(one.created_at)] for one in listed
        ]
        print_table(["ID", "KIND", "MODEL", "STATUS", "SUBMITTED"], rows)

    run(work, url, service)


@tasks.command()
def follow(task_id: TaskId, url: Url = None, service: Service = None) -> None:
    """Print a task's output from its start to its end."""
    from appliance.cli.following import show

    async def work(client: "Client") -> None:
        await show(client, await client.task(task_id))

    try:
        run(work, url, service)
    except KeyboardInterrupt:
        note(f"The task goes on. `lmsp tasks cancel {task_id}` stops it.")
        raise


@tasks.command()
def cancel(task_id: TaskId, url: Url = None, service: Service = None) -> None:
    """Stop a task. It keeps what it has so far."""

    async def work(client: "Client") -> None:
        await client.cancel(task_id)
        say(f"{task_id} is {(await client.task(task_id)).status}.")

    run(work, url, service)


@tasks.command()
def rm(task_id: TaskId, url: Url = None, service: Service = None) -> None:
    """Erase a task and its answer."""

    async def work(client: "Client") -> None:
        from appliance.protocol.errors import Problem
        from appliance.protocol.responses import Response

        result = (await client.task(task_id)).result
        await client.delete_task(task_id)
        if isinstance(result, Response):
            try:
                await client.delete_response(result.id)
            except Problem as problem:
                # Only a response that completed, and asked to be stored, outlives its task.
                if problem.status != 404:
                    raise

    run(work, url, service)
    say(f"Erased {task_id}.")
