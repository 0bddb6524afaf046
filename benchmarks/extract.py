"""Seconds to extract: the whole `tset extract` command, beside Relay's extraction alone."""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

# Neither TVM's import nor the building of the network is timed.
RELAY = """
import time
from tvm import auto_scheduler
from tvm.relay.testing import resnet

module, params = resnet.get_workload(num_layers=50, image_shape=(224, 224, 3), layout="NHWC")
began = time.perf_counter()
tasks, _ = auto_scheduler.extract_tasks(module["main"], params, "llvm -mcpu=core-avx2")
print(len(tasks), time.perf_counter() - began)
"""


def time_relay(python: Path) -> tuple[int, float]:
    offline = os.environ | {"TOPHUB_LOCATION": "NONE"}  # or TVM downloads tuning logs
    result = subprocess.run([python, "-c", RELAY], check=True, stdout=subprocess.PIPE, env=offline)
    tasks, seconds = result.stdout.split()[-2:]
    return int(tasks), float(seconds)


def time_tset(source: str) -> tuple[int, int, float]:
    with tempfile.TemporaryDirectory() as folder:
        command = [
            Path(sys.executable).with_name("tset"),
            "extract",
            source,
            "-d",
            folder,
            "--json",
        ]
        began = time.perf_counter()
        result = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
        return result["networks"], result["tasks"], time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--resnet", required=True, help="ResNet-50 as an ONNX file")
    add("--python", type=Path, help="an interpreter that has TVM 0.19")
    add("sources", nargs="*", default=["tenset", "modern"], help="other sources to time")
    args = parser.parse_args()
    print("| source | networks | tasks | seconds |\n| --- | --- | --- | --- |")
    timings = {source: time_tset(source) for source in (args.resnet, *args.sources)}
    for source, (networks, tasks, seconds) in timings.items():
        print(f"| {Path(source).name} | {networks} | {tasks} | {seconds:.2f} |", flush=True)
    if args.python:
        tasks, seconds = time_relay(args.python)
        print(f"| ResNet-50 in Relay | 1 | {tasks} | {seconds:.2f} |")
        print(f"\nResNet-50: {seconds / timings[args.resnet][2]:.0f}x Relay's speed")


if __name__ == "__main__":
    main()
