"""The exit code does not depend on who reads the output, or whether anybody does."""

import io
import os
import subprocess
import sys
import threading

import pytest

from harness.helpers import start
from harness.lakes import Synthetic, cases
from orchestrator.cli import main

FULL = "error: Cannot write to standard output: No space left on device.\n"


@pytest.fixture(scope="module")
def lake(tmp_path_factory):
    """Its latest run has newly failed."""
    folder = tmp_path_factory.mktemp("lake")
    made = Synthetic(folder)
    made.add(cases(20))
    made.add(cases(20), change=lambda row: {"status": "incorrect", "reason": "wrong"})
    return f"lake.uri={folder}"


def closed_pipe():
    reading, writing = os.pipe()
    os.close(reading)
    return os.fdopen(writing, "w")


def full_disk():
    return open("/dev/full", "w")  # noqa: PTH123


@pytest.mark.parametrize(
    ("command", "usual"),
    [
        ("report", 0),
        ("report --json", 0),
        ("report --html -", 0),
        ("runs --csv", 0),
        ("query select(1)", 0),
        ("--cfg job", 0),
        ("compare previous latest", 5),
        ("compare previous latest --json", 5),
        ("compare previous latest --junit -", 5),
    ],
)
def test_a_closed_pipe_changes_nothing_and_a_full_disk_is_said(lake, capsys, monkeypatch, command, usual):
    for broken, code, said in [(closed_pipe, usual, False), (full_disk, usual or 2, True)]:
        with broken() as stdout, monkeypatch.context() as patch:
            patch.setattr(sys, "stdout", stdout)
            assert main([*command.split(), lake]) == code
        assert (FULL in capsys.readouterr().err) == said


@pytest.mark.parametrize("broken", [closed_pipe, full_disk])
def test_an_error_that_cannot_be_shown_keeps_its_code(monkeypatch, broken):
    with broken() as stderr, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", stderr)
        assert main(["nonsense"]) == 2


@pytest.mark.parametrize(("stream", "cause"), [(full_disk, "No space left"), (lambda: None, "Bad file descriptor")])
def test_help_that_cannot_be_written_is_an_error(capsys, monkeypatch, stream, cause):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", stdout := stream())
        assert main(["runs", "--help"]) == 2
    assert cause in capsys.readouterr().err
    assert stdout is None or stdout.close() is None


def test_a_slow_reader_of_a_non_blocking_pipe_gets_everything(lake, monkeypatch):
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    got = []
    with os.fdopen(reading) as source:
        reader = threading.Timer(0.2, lambda: got.append(source.read()))
        reader.start()
        with os.fdopen(writing, "w") as stdout, monkeypatch.context() as patch:
            patch.setattr(sys, "stdout", stdout)
            assert main(["query", "select repeat('z', 500000) as a", "--json", lake]) == 0
        reader.join()
    assert got[0].count("z") == 500_000


def test_text_that_the_terminal_cannot_show_is_escaped(lake, monkeypatch):
    monkeypatch.setattr(sys, "stdout", stdout := io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert main(["query", "select 'µs' as unit", lake]) == 0
    assert b"\\xb5s" in stdout.buffer.getvalue()


def test_the_process_itself_exits_with_the_verdict_after_its_reader_has_left(lake, tmp_path):
    with closed_pipe() as pipe:
        process = start(
            tmp_path, "compare", "previous", "latest", "--json", lake, stdout=pipe, stderr=subprocess.STDOUT
        )
    assert process.wait() == 5
