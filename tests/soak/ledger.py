"""What the appliance has said that it keeps. Each record is read again, and later must be gone."""

import time
from collections import Counter, deque

RETENTION_SECONDS = 180
_REREAD_SECONDS = 60
_GONE_SECONDS = RETENTION_SECONDS + 10


class Ledger:
    def __init__(self):
        self.counts = Counter()
        self._kept, self._expiring = deque(), deque()

    def note(self, client, path):
        reply = client.get(path)
        assert reply.status_code == 200, f"{path} was never stored"
        self._kept.append((time.time(), client, path, reply.json()))

    def audit(self, *, everything=False):
        while self._kept and (everything or time.time() - self._kept[0][0] > _REREAD_SECONDS):
            noted, client, path, record = self._kept.popleft()
            assert client.get(path).json() == record, f"{path} is lost or has changed"
            self.counts["records read back"] += 1
            self._expiring.append((noted, client, path))
        while self._expiring and time.time() - self._expiring[0][0] > _GONE_SECONDS:
            _, client, path = self._expiring.popleft()
            assert client.get(path).status_code == 404, f"{path} outlived its retention"
            self.counts["records expired"] += 1
