"""What a live service keeps of a conversation in its caches, and what erases that."""

import pytest

from tests.backends.llama.workers import cache_files
from tests.support import lmsp
from tests.support.service import Service
from tests.support.tiny_models import write_tiny_model

pytestmark = pytest.mark.slow

LONG = "All work and no play. " * 20


def test_only_a_stored_conversation_that_was_not_deleted_or_revoked_outlives_a_restart(tmp_path):
    def ask(device, **fields):
        return lmsp.respond(device, LONG, model="tiny", max_output_tokens=4, **fields)

    def devices_on_disk():
        return len({file.parent for file in cache_files(service.state_dir)})

    with Service(tmp_path / "box", models=[write_tiny_model(tmp_path / "tiny.gguf")]) as service:
        keeping, deleting, revoked, private = (service.device() for _ in range(4))
        *_, doomed = map(ask, (keeping, revoked, deleting))
        ask(private, store=False)
        service.stop()
        assert devices_on_disk() == 3

        service.start()
        assert ask(deleting, store=False)["usage"]["cached_tokens"] > 400
        deleting.delete(f"{lmsp.API}/responses/{doomed['id']}").raise_for_status()
        revoked.delete(f"{lmsp.API}/devices/self").raise_for_status()
        assert devices_on_disk() == 1
        cached = [ask(each)["usage"]["cached_tokens"] for each in (keeping, deleting, private)]
        assert cached[0] > 400
        assert cached[1:] == [0, 0]
