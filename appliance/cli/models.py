"""Fetching, listing, loading and deleting models."""

from typing import TYPE_CHECKING, Annotated

import typer

from appliance.cli.output import note, print_json, print_table, relative, say, size
from appliance.cli.target import AsJson, Service, Url, run

if TYPE_CHECKING:
    from appliance.client import Client
    from appliance.protocol.models import Model

Name = Annotated[str, typer.Argument(help="A model's id or alias.")]


def pull(
    model: Annotated[str, typer.Argument(help="OWNER/REPO, OWNER/REPO:Q4_K_M or a hub URL.")],
    url: Url = None,
    service: Service = None,
) -> None:
    """Fetch a model onto the box."""
    from appliance.cli.following import show_own
    from appliance.protocol.base import validate
    from appliance.protocol.tasks import PullRequest

    request = validate(PullRequest, {"model": model})

    async def work(client: "Client") -> None:
        await show_own(client, await client.submit(request))

    run(work, url, service)


def models(as_json: AsJson = False, url: Url = None, service: Service = None) -> None:
    """List the models."""
    listed = run(lambda client: client.models(), url, service)
    if as_json:
        print_json(listed)
        return
    print_table(["MODEL", "STATE", "SIZE", "CONTEXT", "CAN DO"], map(_row, listed))
    for model in listed:
        if model.fault:
            note(f"{model.id}: {model.fault}")
    if not listed:
        note("There is no model yet. `lmsp pull OWNER/REPO` fetches one.")


def load(model: Name, url: Url = None, service: Service = None) -> None:
    """Load a model, so that the next request need not wait."""

    async def work(client: "Client") -> "Model":
        await client.load(model)
        return await client.model(model)

    loaded = run(work, url, service)
    say(f"{loaded.id}: {residence(loaded)}")


def unload(model: Name, url: Url = None, service: Service = None) -> None:
    """Free a model's memory."""
    run(lambda client: client.unload(model), url, service)
    say(f"Unloaded {model}.")


def rm(model: Name, url: Url = None, service: Service = None) -> None:
    """Delete a model from the box."""
    run(lambda client: client.delete_model(model), url, service)
    say(f"Deleted {model}.")


def residence(model: "Model") -> str:
    """Where a loaded model runs, in how much memory, and for how long."""
    facts: list[str] = [model.state]
    if place := model.placement:
        layers = f" ({place.gpu_layers} of {place.layers} layers)" if place.gpu_layers else ""
        facts = [f"{model.state} on {place.device}{layers}"]
        facts += [f"{size(place.memory)} of memory"] if place.memory else []
        facts += [f"{size(place.gpu_memory)} of GPU memory"] if place.gpu_memory else []
    if model.context_length:
        facts.append(f"context {model.context_length}")
    if model.pinned:
        facts.append("pinned")
    elif model.expires_at:
        facts.append(f"unloads {relative(model.expires_at)}")
    return ", ".join(facts)


def _row(model: "Model") -> list[str]:
    state = f"{model.state} ({model.placement.device})" if model.placement else model.state
    abilities = ", ".join(name.replace("_", " ") for name, able in model.capabilities if able)
    return [model.id, state, size(model.size), str(model.context_length or "-"), abilities or "-"]
