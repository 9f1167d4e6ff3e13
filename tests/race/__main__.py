"""Race the appliance against llama-server and Ollama, on this machine."""

import argparse
import json
import random
import signal
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

from tests.race import budgets, report, servers
from tests.race.inputs import Inputs
from tests.race.workloads import WORKLOADS
from tests.support import models

# A peer whose every time so far is this far behind another peer's worst cannot be the best.
HOPELESS = 1.3


def peer(name):
    if name not in servers.OLLAMA and name.split()[:1] != ["llama-server"]:
        raise argparse.ArgumentTypeError(f"name 'llama-server FLAGS' or one of {[*servers.OLLAMA]}")
    return name


def options():
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    add = parser.add_argument
    add("model", nargs="?", type=Path, help="a GGUF file (default: the starter model)")
    add("--only", nargs="*", choices=[w.key for w in WORKLOADS], help="just these workloads")
    peers = [*servers.LLAMA_SERVER, *servers.OLLAMA]
    add("--peers", nargs="*", type=peer, default=peers, help=f"default: {peers}")
    add("--budgets", nargs="*", choices=budgets.BUDGETS, help="these budgets (none named: all)")
    add("--rounds", type=int, default=3)
    add("--scale", type=float, default=1, help="multiplies the length of the long prompts")
    add("--text", type=Path, help="take the long prompts from this file")
    add("--seed", type=int, default=random.randrange(10**6), help="repeat a run's requests")
    add("--llama-server", type=Path, help="use this binary instead of building one")
    add("--out", type=Path, default=Path("build/bench"), help="for the table, chart and raw times")
    return parser.parse_args()


def contenders(args, folder, model, *, embeds=False):
    yield servers.Appliance(folder, model, embeds=embeds)
    for name in args.peers:
        if name not in servers.OLLAMA:
            binary = args.llama_server or servers.llama_server_binary()
            yield servers.LlamaServer(name, folder, model, binary, embeds=embeds)
        elif binary := servers.ollama_binary():
            # Its default context would cut longer prompts short.
            context = 8192 if args.scale > 1.5 else None
            yield servers.Ollama(name, folder, model, binary, embeds=embeds, context=context)
        else:
            print(f"Racing without {name}: install Ollama or micromamba to have it.")


def race(args, workload, field):
    seconds = {server.name: [] for server in field}
    running = list(field)
    for turn in range(args.rounds):
        first = turn % len(running)
        for server in running[first:] + running[:first]:
            servers.settle(field)
            inputs = Inputs(f"{args.seed}/{workload.key}/{turn}", args.scale, args.text)
            seconds[server.name].append(workload.run(server, inputs))
            print(
                f"{workload.key:9}{seconds[server.name][-1]:8.3f}  {server.name}", file=sys.stderr
            )
        bar = HOPELESS * min((max(seconds[peer.name]) for peer in running[1:]), default=0)
        running[1:] = [peer for peer in running[1:] if min(seconds[peer.name]) <= bar]
    return report.Row(workload, seconds)


def main():
    # So that the servers are stopped on the way out.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    args = options()
    model = args.model.resolve() if args.model else models.starter()
    everything = args.only is None and args.budgets is None
    chosen = [w for w in WORKLOADS if everything or w.key in (args.only or ())]
    args.out.mkdir(parents=True, exist_ok=True)
    parts = [f"{model.name}, seed {args.seed}, scale {args.scale:g}, median of {args.rounds}"]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        if chosen:
            with ExitStack() as stack:
                field = [stack.enter_context(each) for each in contenders(args, folder, model)]
                rows = [race(args, workload, field) for workload in chosen]
            times = {row.workload.key: row.seconds for row in rows}
            (args.out / "race.json").write_text(json.dumps(times, indent=1))
            if len(field) > 1:
                parts.append(report.table(rows))
                (args.out / "race.svg").write_text(report.chart(rows))
        if everything or args.budgets is not None:
            embedders = contenders(args, folder / "embed", models.embedder(), embeds=True)
            run = SimpleNamespace(model=model, embedders=embedders, llama_server=args.llama_server)
            parts.append(budgets.table(args.budgets or budgets.BUDGETS, folder, run))
    text = "\n\n".join(parts) + "\n"
    (args.out / "race.md").write_text(text)
    print(text, end="")


if __name__ == "__main__":
    main()
