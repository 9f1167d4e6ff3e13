"""What `lmsp doctor` looks at. It changes nothing, and works whether or not the service runs."""

import os
import shutil
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from appliance.backends.llama.backend import NO_ENGINE
from appliance.backends.llama.process import find_devices
from appliance.cli.output import size
from appliance.client import Client, Unreachable
from appliance.config import Settings
from appliance.config.lan import LanSettings
from appliance.network.addresses import lan_addresses
from appliance.network.container import reachability_hint
from appliance.network.listeners import listen
from appliance.network.mounted import MountedCertificate
from appliance.protocol.base import JsonObject
from appliance.protocol.errors import Fatal, Problem
from appliance.protocol.models import Model
from appliance.store import preflight
from appliance.store.folder import check_writable

_LOW_SPACE = 500 * 10**6
_SANDBOX_FIXES = {
    "landlock": "Run Linux 5.13 or later with `landlock` in its lsm= list, and let the container's "
    "seccomp profile allow it.",
    "seccomp": "Install libseccomp (libseccomp2 on Debian).",
}


@dataclass(frozen=True)
class Finding:
    verdict: Literal["ok", "warn", "FAULT"]
    subject: str
    text: str


async def examine(settings: Settings) -> list[Finding]:
    findings = [*_volumes(settings), _key(settings)]
    try:
        async with Client.local(settings.admin_socket) as client:
            status, models = await client.status(), await client.models()
    except Unreachable:
        findings += _network(settings)
        findings.append(Finding("warn", "service", "Not running here. `lmsp start` starts it."))
        findings += [*_ports(settings), *_certificate_files(settings.lan)]
    else:
        findings += _running_network(settings, status.network["mode"])
        findings.append(Finding("ok", "service", f"Running at {status.network['url']}."))
        findings += [*_running_lan(status.network), *_models(models)]
    return findings + await _engine(settings)


def _volumes(settings: Settings) -> Iterator[Finding]:
    yield _volume("state", settings.state_dir, unwritable="FAULT")
    # Models that are there already can be served from a read-only volume.
    yield _volume("models", settings.models_dir, unwritable="warn")
    for folder in settings.extra_model_dirs:
        if not os.access(folder, os.R_OK | os.X_OK):
            fix = "Mount it, with :z under SELinux, or take it out of extra_model_dirs."
            yield Finding("FAULT", "models", f"Uid {os.getuid()} cannot read {folder}. {fix}")


def _volume(subject: str, folder: Path, unwritable: Literal["warn", "FAULT"]) -> Finding:
    try:
        free = shutil.disk_usage(check_writable(folder)).free
    except Fatal as fault:
        return Finding(unwritable, subject, str(fault))
    if free < _LOW_SPACE:
        left = size(free) if free else "nothing"
        return Finding("warn", subject, f"{folder} has {left} free. Make room on its volume.")
    return Finding("ok", subject, f"{folder}, {size(free)} free.")


def _key(settings: Settings) -> Finding:
    path = settings.key_file
    try:
        if preflight(settings) is None:
            return Finding("ok", "key", f"The first start will create {path}.")
    except Fatal as fault:
        return Finding("FAULT", "key", str(fault))
    if path.exists() and path.stat().st_mode & (stat.S_IRGRP | stat.S_IROTH):
        fix = "Run chmod 600 on it, or give a Podman secret mode=0400 and this uid."
        return Finding("warn", "key", f"Other users can read {path}. {fix}")
    return Finding("ok", "key", f"{path}.")


def _ports(settings: Settings) -> Iterator[Finding]:
    ports = {"port": settings.port} | (
        {"lan.port": settings.lan.port} if settings.lan.enabled else {}
    )
    for setting, port in ports.items():
        try:
            for listener in listen(port, setting, beyond_loopback=False):
                listener.close()
        except Fatal as fault:
            yield Finding("FAULT", "port", str(fault))
        else:
            yield Finding("ok", "port", f"{port} is free.")


def _network(settings: Settings) -> Iterator[Finding]:
    if hint := reachability_hint(settings):
        yield Finding("warn", "network", hint)
    elif not settings.lan.enabled:
        yield Finding("ok", "network", "Loopback only. lan.enabled opens it to the LAN.")
    elif addresses := ", ".join(str(address.ip) for address in lan_addresses()):
        ports = (
            f"TCP {settings.port} and {settings.lan.port}" + ", UDP 5353" * settings.lan.announce
        )
        yield Finding("ok", "network", f"LAN mode on {addresses}. A firewall must admit {ports}.")
    else:
        yield Finding("FAULT", "network", "LAN mode, but no LAN address. Bring the network up.")
    if settings.lan.enabled and not settings.lan.announce:
        yield Finding("ok", "announcing", "Off. With lan.announce, applications find the box.")


def _running_network(settings: Settings, mode: str) -> Iterator[Finding]:
    if (mode == "lan") == settings.lan.enabled:
        yield from _network(settings)
    else:
        fix = "Give this command the service's LMSP_CONFIG, or restart the service on these."
        yield Finding("warn", "network", f"It runs in {mode} mode, unlike these settings. {fix}")


def _certificate_files(lan: LanSettings) -> Iterator[Finding]:
    if lan.enabled and lan.certificate_file and lan.key_file:
        try:
            mounted = MountedCertificate(lan.certificate_file, lan.key_file, lan.hosts)
        except Fatal as fault:
            yield Finding("FAULT", "certificate", str(fault))
        else:
            yield _certificate(mounted.status())


def _certificate(status: JsonObject) -> Finding:
    if fault := status.get("fault"):
        return Finding("FAULT", "certificate", fault)
    return Finding("ok", "certificate", f"Valid until {status['expires_at'][:10]}.")


def _running_lan(network: JsonObject) -> Iterator[Finding]:
    if certificate := network.get("certificate"):
        yield _certificate(certificate)
    match network.get("announcing"):
        case {"fault": str(fault)}:
            yield Finding("FAULT", "announcing", fault)
        case {"name": str(name), "host": host}:
            yield Finding("ok", "announcing", f"As {name}, at {host}.")
        case {}:
            fix = "It needs a private address on an interface with multicast, which a VPN's lacks."
            yield Finding("warn", "announcing", f"Nothing is announced yet. {fix}")


def _models(models: list[Model]) -> Iterator[Finding]:
    if not models:
        yield Finding("warn", "models", "There are none. `lmsp pull OWNER/REPO` fetches one.")
    for model in models:
        if model.fault:
            yield Finding("warn", "models", f"{model.id}: {model.fault}")


async def _engine(settings: Settings) -> list[Finding]:
    if not find_spec("llama_cpp"):
        return [Finding("warn" if settings.upstreams else "FAULT", "engine", NO_ENGINE)]
    try:
        devices = await find_devices(settings.engine.device)
    except Problem as problem:
        fix = 'Check the GPU\'s driver, or set engine.device = "cpu".'
        return [Finding("FAULT", "engine", f"{problem.detail} {fix}")]
    findings = [
        Finding("ok", "sandbox", f"{name} is in force.")
        if name in devices.protections
        else Finding("warn", "sandbox", f"{name} is not in force. {fix}")
        for name, fix in _SANDBOX_FIXES.items()
    ]
    if settings.engine.device == "gpu" and not devices.gpus:
        return [*findings, Finding("FAULT", "GPU", devices.fault)]
    if not devices.gpus:
        threads = settings.engine.threads or devices.threads
        return [*findings, Finding("ok", "GPU", f"None in use. Processor threads: {threads}.")]
    return findings + [
        Finding("ok", "GPU", f"{g.name}, {size(g.free)} free.") for g in devices.gpus
    ]
