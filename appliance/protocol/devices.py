"""Devices, and the calls that admit them."""

from datetime import datetime
from typing import Literal

from pydantic import Field

from appliance.protocol.base import Input, Output
from appliance.protocol.errors import Problem

Role = Literal["user", "admin"]


class Device(Output):
    id: str
    name: str
    role: Role
    created_at: datetime
    last_seen_at: datetime | None = None

    def require_admin(self, action: str) -> None:
        if self.role != "admin":
            raise Problem(
                "admin_required",
                f"Only an admin's device may {action}. `lmsp pair --admin` on the box admits one.",
            )


class DeviceList(Output):
    data: list[Device]


class PairRequest(Input):
    code: str = Field(max_length=64)
    device_name: str = Field(min_length=1, max_length=200)


class DeviceRequest(Input):
    name: str = Field(min_length=1, max_length=200)
    role: Role = "user"


class Paired(Output):
    token: str
    """Shown once. The service keeps only its hash."""
    token_type: Literal["bearer"] = "bearer"
    device: Device
    service_id: str


class PairingCodeRequest(Input):
    role: Role = "user"


class PairingCode(Output):
    code: str
    link: str
    expires_at: datetime
