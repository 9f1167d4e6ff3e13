"""The document at `/.well-known/lmsp.json`."""

from pydantic import Field

from appliance.protocol.base import Output

DEFAULT_PORT = 17832
DESCRIPTION_PATH = ".well-known/lmsp.json"
SERVICE_TYPE = "_lmsp._tcp.local."
LMSP_VERSION = "1.0"


class ServiceIdentity(Output):
    id: str
    name: str
    version: str


class Interface(Output):
    kind: str
    version: str
    url: str
    transport: str = "http+json"


class ServiceCapabilities(Output):
    streaming: bool = False
    tasks: bool = False
    event_resume: bool = False
    conversations: bool = False
    model_management: bool = False


class Authentication(Output):
    type: str = "bearer"
    pairing_url: str | None = None


class Description(Output):
    protocol: str = Field(pattern="^lmsp$")
    versions: list[str]
    service: ServiceIdentity
    interfaces: list[Interface]
    capabilities: ServiceCapabilities = Field(default_factory=ServiceCapabilities)
    authentication: Authentication = Field(default_factory=Authentication)
    openapi: str | None = None
