"""Workers that really crash, hang and abort. Each costs one program."""

import pytest
import sabotage
from small_tasks import double

import tensorset
from tensorset.api import measure as measure_api
from tensorset.measure import bench, system
from tensorset.store.ids import program_id


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.setattr(measure_api, "slots_for", sabotage.slots(tmp_path))
    return tensorset.open(tmp_path / "dataset")


def add(data, task, *steps):
    common = {"task_id": task.id, "target_kind": "llvm"}
    data.add("tasks", [task.to_row()])
    data.add(
        "programs", [common | {"program_id": program_id(task.id, s), "steps": s} for s in steps]
    )


def outcomes(data):
    steps = {row["program_id"]: row["steps"] for row in data.programs().to_pylist()}
    return {steps[row["program_id"]]: row for row in data.measurements().to_pylist()}


def test_each_fault_has_its_status_and_costs_only_itself(data):
    wanted = {
        "segfault": ("crashed", "SIGSEGV"),
        "hang": ("run_timeout", "over 0.5 s"),
        "abort": ("compile_error", "SIGABRT\nLLVM ERROR"),
        "wrong": ("wrong_result", "values are wrong"),
        "idle": ("wrong_result", "is nan"),
        "memory": ("compile_error", "out of memory"),
    }
    good = [sabotage.steps_with("none", n) for n in range(len(wanted))]
    good.append(sabotage.steps_with("killed once"))
    mixed = [each for pair in zip(good, map(sabotage.steps_with, wanted)) for each in pair]
    add(data, double(64), *mixed, good[-1], '[["RE",1,[0,1]]]')

    result = data.measure(timeout=0.5)

    found = outcomes(data)
    assert result.measured == len(found) == 14
    for fault, (status, words) in wanted.items():
        row = found[sabotage.steps_with(fault)]
        assert (row["status"], row["latency_s"]) == (status, None), row["error"]
        assert words in row["error"]
    assert found['[["RE",1,[0,1]]]']["status"] == "invalid"
    assert all(found[steps]["latency_s"] == min(found[steps]["costs_s"]) > 0 for steps in good)
    assert data.measure().measured == 0
    assert data.measure(timeout=0.5, retry_failed=True).measured == 7


def test_a_compile_that_never_ends_times_out(data, monkeypatch):
    monkeypatch.setattr(bench, "COMPILE_TIMEOUT_S", 4)
    add(data, double(8), sabotage.steps_with("stall"), "[]")
    assert data.measure().statuses == {"compile_timeout": 1, "ok": 1}


def test_a_task_that_keeps_failing_is_left_for_the_next(data):
    bad = double(16)
    add(data, bad, *(sabotage.steps_with("wrong", n) for n in range(6)))
    add(data, double(24), "[]")
    said = []
    result = data.measure(max_errors=2, say=said.append)
    assert (result.statuses, result.remaining) == ({"wrong_result": 2, "ok": 1}, 4)
    assert list(result.skipped) == [bad.id]
    assert "2 programs in a row failed, most often with wrong_result" in said[0]


def test_a_broken_set_up_is_reported_as_such(data, tmp_path, monkeypatch):
    monkeypatch.setattr(measure_api, "slots_for", sabotage.slots(tmp_path, every="segfault"))
    add(data, double(16), "[]")
    with pytest.raises(tensorset.TensorSetError, match=r"trivial kernel(.|\n)*SIGSEGV"):
        data.measure()
    assert data.measurements().num_rows == data.runs().num_rows == 0


def test_the_timeout_given_is_enforced_however_short(tmp_path):
    data = tensorset.open(tmp_path)
    add(data, double(2**22), "[]")
    result = data.measure(timeout=1e-5)
    assert (result.statuses, result.failed) == ({"run_timeout": 1}, True)


def test_a_task_too_big_for_memory_is_skipped_and_gets_no_label(data, monkeypatch):
    monkeypatch.setattr(system, "usable_memory", lambda: 2**30)
    add(data, double(2**29), "[]")
    result = data.measure()
    assert "GiB of memory" in next(iter(result.skipped.values()))
    assert data.measurements().num_rows == 0
