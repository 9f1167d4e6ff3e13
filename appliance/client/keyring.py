"""The services that this user has paired with, each in a file that only its owner can read."""

import os
import tempfile
from hashlib import sha256
from pathlib import Path
from typing import Self

from platformdirs import user_config_path
from pydantic import BaseModel, Field, ValidationError

from appliance.client.errors import not_paired
from appliance.client.trust import Trust
from appliance.protocol.devices import Device


class Pairing(BaseModel):
    service_id: str
    service_name: str
    token: str = Field(repr=False)
    device: Device
    trust: Trust
    last_seen: str
    """The address to try first. Only a hint: the service is known by its id."""


class Keyring:
    """A file for each service, replaced whole, so that two programs cannot lose each other's."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @classmethod
    def default(cls, name: str = "services") -> Self:
        return cls(user_config_path("lmsp") / name)

    def all(self) -> list[Pairing]:
        return [self._read(path) for path in sorted(self.folder.glob("*.json"))]

    def get(self, service_id: str) -> Pairing | None:
        path = self._path(service_id)
        return self._read(path) if path.exists() else None

    def choose(self, service: str | None = None) -> Pairing:
        """By id or name, or the only one."""
        known = self.all()
        fitting = [
            pairing
            for pairing in known
            if service in {None, pairing.service_id}
            or pairing.service_name.casefold() == (service or "").casefold()
        ]
        if len(fitting) == 1:
            return fitting[0]
        if not known:
            raise not_paired("No service is paired. Run `lmsp connect` with a link or a code.")
        choices = ", ".join(f"{one.service_name} ({one.service_id})" for one in fitting or known)
        raise not_paired(f"Name the service with --service. Paired are: {choices}.")

    def save(self, pairing: Pairing) -> None:
        self.prepare()
        # mkstemp makes the file with mode 0600, so there is no moment at which others can read it.
        descriptor, draft = tempfile.mkstemp(dir=self.folder)
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(pairing.model_dump_json(indent=2).encode())
                file.flush()
                os.fsync(descriptor)
            Path(draft).replace(self._path(pairing.service_id))
        finally:
            Path(draft).unlink(missing_ok=True)

    def prepare(self) -> None:
        """Fail now if the folder cannot be made, and not after a code has been spent."""
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)

    def note_address(self, service_id: str, address: str) -> None:
        if (pairing := self.get(service_id)) and pairing.last_seen != address:
            self.save(pairing.model_copy(update={"last_seen": address}))

    def forget(self, service_id: str) -> None:
        self._path(service_id).unlink(missing_ok=True)

    def _path(self, service_id: str) -> Path:
        # An id is any text that a service likes.
        return self.folder / f"{sha256(service_id.encode()).hexdigest()[:32]}.json"

    def _read(self, path: Path) -> Pairing:
        try:
            return Pairing.model_validate_json(path.read_bytes())
        except ValidationError:
            raise not_paired(f"{path} is damaged. Delete it and run `lmsp connect`.") from None
