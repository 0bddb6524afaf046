"""What all commands share: exit statuses, errors, and what reaches a terminal."""

import errno
import signal
import subprocess
import sys

import pytest
from made_up import add_tasks, tset
from tensorset.cli import output
from tensorset.cli.main import COMMANDS

from tensorset.api import status as status_api
from tensorset.errors import TensorSetError, UsageError
from tensorset.store.store import Store


def python(code, *arguments):
    return subprocess.Popen(
        [sys.executable, "-c", code, *arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def test_help_imports_nothing_heavy():
    code = """
import sys
from tensorset.cli.main import COMMANDS, tset
for words in [[], *([name] for name in COMMANDS)]:
    tset([*words, "--help"], standalone_mode=False)
print(sorted({"numpy", "pyarrow", "llvmlite", "onnx", "rich", "tqdm"} & set(sys.modules)))
"""
    text, errors = python(code).communicate()
    assert (errors, text.splitlines()[-1]) == ("", "[]")
    assert text.count("--dataset DIR") == text.count("--json ") == len(COMMANDS)


def test_a_command_does_without_pandas_and_leaves_it_usable(tmp_path):
    add_tasks(Store(tmp_path), 1)
    code = """
import sys, pyarrow
from tensorset.cli.main import tset
tset(["status", "-d", sys.argv[1]], standalone_mode=False)
print("pandas" in sys.modules, pyarrow.table({"a": [1]}).to_pandas().shape)
"""
    assert python(code, tmp_path).communicate()[0].endswith("False (1, 1)\n")


@pytest.mark.parametrize(
    ("error", "status", "text"),
    [
        (TensorSetError("no \x1b]0;title\x07"), 1, "Error: no \\x1b]0;title\\x07"),
        (UsageError("wrong"), 2, "Error: wrong"),
        (OSError(errno.EACCES, "Permission denied", "a/b"), 1, "a/b: Permission denied"),
        (MemoryError(), 1, "out of memory"),
        (KeyboardInterrupt(), 130, "Interrupted"),
        (ZeroDivisionError("oops"), 1, "--debug"),
    ],
)
def test_failures_have_a_traceback_only_with_debug(tmp_path, monkeypatch, error, status, text):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr(status_api, "status", fail)
    result = tset("status", "-d", tmp_path, "--json")
    assert (result.exit_code, result.stdout) == (status, "")
    assert text in result.stderr
    assert "Traceback" not in result.stderr
    for words in (["--debug", "status"], ["status", "--debug"]):
        assert "Traceback" in tset(*words, "-d", tmp_path).stderr


def test_wrong_usage_exits_with_2_and_names_the_nearest():
    result = tset("statos")
    assert result.exit_code == 2
    assert "Did you mean status?" in result.stderr
    assert tset("export", "--step-idx", "0").exit_code == 2


def test_the_dataset_may_be_named_by_the_environment(tmp_path, monkeypatch):
    add_tasks(Store(tmp_path), 3)
    monkeypatch.setenv("TSET_DATASET", str(tmp_path))
    assert tset("status").stdout.startswith("3 tasks")


def test_sigterm_ends_a_command_as_ctrl_c_does(tmp_path):
    code = """
import time
from tensorset.api import status
from tensorset.cli.main import main
status.status = lambda *_, **__: (print(flush=True), time.sleep(60))
main()
"""
    process = python(code, "status", "-d", tmp_path)
    process.stdout.readline()
    process.send_signal(signal.SIGTERM)
    assert process.communicate()[1].startswith("Interrupted")
    assert process.returncode == 130


def test_a_closed_pipe_is_no_error_message(tmp_path):
    add_tasks(Store(tmp_path), 1)
    process = python("from tensorset.cli.main import main; main()", "status", "-d", tmp_path)
    process.stdout.close()
    with process:
        assert process.stderr.read() == ""


@pytest.mark.parametrize(("terminal", "expected"), [(False, "50 of 100"), (True, "50/100")])
def test_progress_is_a_bar_on_a_terminal_and_lines_in_a_log(
    monkeypatch, capsys, terminal, expected
):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    monkeypatch.setattr(output, "_LOG_INTERVAL_S", 0)
    monkeypatch.setattr(output, "_BAR_DELAY_S", 0)
    with output.ProgressDisplay() as progress:
        progress("programs", 50, 100, "best \x1b[31m")
    printed = capsys.readouterr()
    assert expected in printed.err
    assert ("\r" in printed.err, "\x1b[31m" in printed.err, printed.out) == (terminal, False, "")
