"""The rows that say where and how a measurement was made."""

from __future__ import annotations

import json
import time
import uuid
from dataclasses import asdict
from importlib.metadata import version
from typing import Any

from tensorset.codegen.llvm import CODEGEN_VERSION, LLVM_VERSION
from tensorset.measure import system
from tensorset.measure.device import Description
from tensorset.store.ids import content_id


def machine_row(device: Description) -> dict[str, Any]:
    hardware = {
        "kind": device.target.split()[0],
        "model": device.model,
        "cores": device.cores,
        "caches": list(device.caches),
        "limits": json.dumps(device.limits, sort_keys=True),
    }
    versions = {"tensorset": version("tensorset"), "llvm": LLVM_VERSION, **device.versions}
    row = hardware | {
        "hardware_id": _digest(hardware),
        "memory_bytes": device.memory_bytes,
        "driver": device.driver,
        "versions": json.dumps(versions, sort_keys=True),
    }
    return row | {"machine_id": _digest([row, system.host_identity(), device.identity])}


def run_row(device: Description, seed: int, **circumstances: Any) -> dict[str, Any]:
    """`circumstances` are whatever else changes the meaning of the run's labels."""
    settings = {
        "threads": device.threads,
        "policy": json.dumps(asdict(device.policy) | circumstances, sort_keys=True),
        "codegen_version": CODEGEN_VERSION,
    }
    return settings | {
        "run_id": content_id(uuid.uuid4().hex),
        "machine_id": machine_row(device)["machine_id"],
        "command": "measure",
        "target": device.target,
        "seed": seed,
        "started": time.time(),
        "settings_id": _digest(settings),
    }


def _digest(value: Any) -> str:
    return content_id(json.dumps(value, sort_keys=True))
