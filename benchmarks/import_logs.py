"""Time `tset import` beside Ansor's log reader, and compare the dataset's size with the log's.

    python benchmarks/import_logs.py LOG... --ansor-python PATH [--records 100000]

Each log is grown to the wanted length with new tile sizes and costs, so that no record repeats.
`tset` is timed as a whole command, and Ansor only while it reads.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path

ANSOR_READER = """
import sys, time
from tvm import auto_scheduler
began = time.perf_counter()
count = sum(1 for _ in auto_scheduler.RecordReader(sys.argv[1]))
print(count, time.perf_counter() - began)
"""


def grown(log: Path, count: int) -> Iterator[str]:
    chance = random.Random(0)
    records = [json.loads(text) for text in log.read_text().splitlines() if text.startswith("{")]
    for number, record in enumerate(islice(cycle(records), count)):
        for step in record["i"][1][1]:
            if step[0] == "SP":
                chance.shuffle(step[4])
        costs, error, wall, began = record["r"]
        if not error:
            costs = [jittered(cost, chance) for cost in costs]
        result = [costs, error, jittered(wall, chance), began + number]
        yield json.dumps(record | {"r": result}) + "\n"


def jittered(seconds: float, chance: random.Random) -> float:
    return float(f"{seconds * chance.uniform(0.8, 1.25):.6g}")  # TVM writes six digits


def compare(log: Path, count: int, ansor_python: str, scratch: Path) -> str:
    large, dataset = scratch / "log.json", scratch / "dataset"
    with large.open("w") as file:
        file.writelines(grown(log, count))
    environment = os.environ | {"TOPHUB_LOCATION": "NONE"}
    reader = [ansor_python, "-c", ANSOR_READER, large]
    read, ansor_s = subprocess.check_output(reader, env=environment).split()

    command = [Path(sys.executable).with_name("tset"), "import", large, "-d", dataset, "--json"]
    began = time.perf_counter()
    imported = json.loads(subprocess.check_output(command))["records"]
    tset_s = time.perf_counter() - began
    if not int(read) == imported == count:
        raise SystemExit(f"of {count} records, Ansor read {int(read)} and tset {imported}")

    log_bytes = large.stat().st_size
    stored = sum(path.stat().st_size for path in dataset.rglob("*.parquet"))
    return (
        f"{log.name}: Ansor {count / float(ansor_s):,.0f} records/s, tset {count / tset_s:,.0f} "
        f"({float(ansor_s) / tset_s:.1f}x); {log_bytes / count:.0f} bytes a record in the log, "
        f"{stored / count:.0f} stored (1/{log_bytes / stored:.1f})"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("logs", nargs="+", type=Path)
    parser.add_argument("--ansor-python", required=True, help="an interpreter with TVM 0.19")
    parser.add_argument("--records", type=int, default=100_000)
    options = parser.parse_args()
    for log in options.logs:
        with tempfile.TemporaryDirectory() as scratch:
            print(compare(log, options.records, options.ansor_python, Path(scratch)), flush=True)


if __name__ == "__main__":
    main()
