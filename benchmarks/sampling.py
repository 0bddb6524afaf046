"""Distinct programs sampled a second: ours on one core, beside Ansor's on all of them."""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import tempfile
import time
from pathlib import Path

from tensorset.ansor.task_files import ImportedTask, read_task_file
from tensorset.schedule.hardware import Hardware
from tensorset.schedule.sampling import sample_programs

TASKS = ("dense", "conv", "depthwise", "softmax", "avgpool", "batch_matmul")


def compare(name: str, args: argparse.Namespace, task_file: Path) -> str:
    command = [args.python, args.peers / "ansor_baseline.py", "--sample-only", "--task", name]
    command += ["--programs", str(args.programs), "--save-task", task_file]
    command += ["--params", json.dumps(args.sizes.get(name, {}))]
    peer = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)

    (imported,) = read_task_file(task_file)
    assert isinstance(imported, ImportedTask)
    began = time.perf_counter()
    count = len(sample_programs(imported.task, Hardware.cpu(os.cpu_count() or 1), args.programs))
    rate, peer_rate = count / (time.perf_counter() - began), peer["sampled_per_s"]
    theirs = f"{peer['programs']} at {peer_rate:.0f}/s"
    return f"| {name} | {theirs} | {count} at {rate:.0f}/s | {rate / peer_rate:.1f}x |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--peers", type=Path, required=True, help="the folder that holds ansor_baseline.py")
    add("--python", type=Path, required=True, help="an interpreter that has TVM 0.19")
    add("--programs", type=int, default=256, help="for each task (default: 256)")
    add("--sizes", type=json.loads, default={}, help='other sizes, such as {"dense": {"m": 64}}')
    args = parser.parse_args()
    print("| task | Ansor | TensorSet | ratio |\n| --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as folder:
        for name in TASKS:
            print(compare(name, args, Path(folder, f"{name}.task.pkl")), flush=True)


if __name__ == "__main__":
    main()
