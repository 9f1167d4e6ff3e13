"""Put mixed load on a live appliance, and fail if it grows or loses anything."""

import argparse
import json
import random
import shutil
import sys
import tempfile
import time
from pathlib import Path

from tests.soak.gauges import trends
from tests.soak.soak import Soak, appliance

# Before this, the caches and the store are still filling in the middle third.
SHORTEST_JUDGED_MINUTES = 15


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
    add = parser.add_argument
    add("--minutes", type=float, default=30)
    add("--pause", type=float, default=2, help="mean seconds between the visits of a device")
    add("--seed", type=int, default=random.randrange(10**6), help="repeat a run's visits")
    options = parser.parse_args()
    folder = Path(tempfile.mkdtemp(prefix="soak-"))
    print(f"seed {options.seed}; the log and the samples stay in {folder} on a failure", flush=True)
    with appliance(folder) as service:
        soak = Soak(service, seed=options.seed, pause=options.pause)
        end = time.monotonic() + options.minutes * 60
        soak.run(until=lambda: time.monotonic() > end)
    (folder / "samples.json").write_text(json.dumps(soak.samples))

    for name, count in sorted(soak.counts.items()):
        print(f"{count:8}  {name}")
    print(f"\n{'medians; sizes in MiB':24}{'first':>9}{'middle':>9}{'last':>9}{'peak':>9}")
    for trend in trends(soak.samples):
        print(f"{trend.name:24}" + "".join(f"{x:9.1f}" for x in (*trend.thirds, trend.peak)))
        if trend.grows and options.minutes >= SHORTEST_JUDGED_MINUTES:
            soak.faults.append(f"{trend.name} grows")
    if options.minutes < SHORTEST_JUDGED_MINUTES:
        print(f"Growth is judged from {SHORTEST_JUDGED_MINUTES} minutes on.")
    if soak.faults:
        sys.exit("\n".join([*soak.faults, f"{len(soak.faults)} faults"]))
    shutil.rmtree(folder)
    print("No faults.")


if __name__ == "__main__":
    main()
