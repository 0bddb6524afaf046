"""A long check: every task of the built-in suites samples for both targets, and measures `ok`."""

from __future__ import annotations

import argparse
from collections import Counter
from pathlib import Path

import tensorset


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=Path, help="running again on the same folder goes on")
    parser.add_argument("--sources", nargs="+", default=["tenset", "modern"])
    parser.add_argument("--programs", type=int, default=1, help="for each task and target")
    parser.add_argument("--time-budget", type=float, help="seconds of measuring")
    parser.add_argument("--threads", type=int, help="of each program")
    args = parser.parse_args()

    data = tensorset.open(args.dataset)
    data.extract(*args.sources)
    tasks = set(data.tasks()["task_id"].to_pylist())
    without = 0
    for target in "llvm", "cuda":
        data.sample(target=target, programs=args.programs)
        have = data.read("programs", filter={"target_kind": target})["task_id"].to_pylist()
        without += len(tasks - set(have))
        print(f"{target}: {len(set(have))} of {len(tasks)} tasks have programs", flush=True)
    result = data.measure(threads=args.threads, time_budget=args.time_budget, say=print)
    rows = data.measurements().to_pylist()
    statuses = Counter(row["status"] for row in rows)
    good = {row["task_id"] for row in rows if row["status"] == "ok"}
    print(f"{dict(statuses)}; {len(good)} tasks have a label; {len(result.skipped)} were skipped")
    raise SystemExit(bool(without or set(statuses) - {"ok"} or tasks - good - set(result.skipped)))


if __name__ == "__main__":
    main()
