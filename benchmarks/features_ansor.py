"""Ansor's side of features.py: sample programs, save them, and time their features."""

import json
import os
import sys
import time
from pathlib import Path

os.environ["TOPHUB_LOCATION"] = "NONE"  # or TVM downloads tuning logs


def main() -> None:
    peers, workload, kind, count, folder = sys.argv[1:]
    sys.path.insert(0, peers)
    from ansor_baseline import ansor, make_task, sample, save_task
    from make_reference import TARGETS, WORKLOADS, feature, log_record

    define, parameters = WORKLOADS[workload]
    target, hardware = TARGETS[kind]
    task = make_task(define(**parameters), target, ansor.HardwareParams(*hardware))
    states = sample(task, int(count), seed=0)
    save_task(task, Path(folder, "task.pkl"))
    steps = [log_record(task, state)["i"][1][1] for state in states]

    began = time.perf_counter()
    feature.get_per_store_features_from_states(states, task)
    seconds = time.perf_counter() - began
    Path(folder, "result.json").write_text(json.dumps({"seconds": seconds, "steps": steps}))


if __name__ == "__main__":
    main()
