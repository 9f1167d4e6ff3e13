"""Gives an appliance that has no model a small one. scripts/run calls this before `lmsp start`.

The service runs unseen for as long as the pull takes. So the progress bar has the terminal to
itself, and the pairing code of the real start is the last thing on the screen.
"""

import subprocess
import sys
import time

from appliance.cli.supervise.health import answers
from appliance.config import Settings, load_settings
from appliance.models.volume import scan
from appliance.protocol.errors import Fatal

STARTER = "HuggingFaceTB/SmolLM2-135M-Instruct"
_LMSP = (sys.executable, "-P", "-m", "appliance.cli")


def _has_models(settings: Settings) -> bool:
    return bool(
        settings.pull or settings.upstreams or scan(settings.models_dir, settings.extra_model_dirs)
    )


def _fetch(settings: Settings) -> None:
    hidden = subprocess.DEVNULL
    with subprocess.Popen((*_LMSP, "serve"), stdout=hidden, stderr=hidden) as service:
        try:
            while not answers(str(settings.admin_socket)):
                if service.poll() is not None:
                    return
                time.sleep(0.1)
            print(f"Fetching a first model, {STARTER} (270 MB), once.", flush=True)
            if subprocess.call((*_LMSP, "pull", STARTER)) != 0:
                print(f"Starting without a model. To try again: lmsp pull {STARTER}", flush=True)
        finally:
            service.terminate()


def main() -> None:
    """A fault that keeps the service from starting is left for `lmsp start` to report."""
    try:
        settings = load_settings()
        if not _has_models(settings):
            _fetch(settings)
    except Fatal:
        pass
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
