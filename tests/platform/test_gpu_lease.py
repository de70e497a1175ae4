"""The lease, among real processes."""

import contextlib
import select
import subprocess
import sys

import pytest

from harness.helpers import ROOT

MEMBER = """
import sys, threading
from pathlib import Path
from orchestrator.platform.gpu_lease import LEASE, Access

LEASE.join(Path(sys.argv[1]), lambda: None, lambda access: None)
for line in sys.stdin:
    print(eval(line), flush=True)
"""
SHARE = "(scope := LEASE.hold(Access.SHARED)).__enter__()"


class Member:
    def __init__(self, process):
        self.process = process

    def send(self, code):
        self.process.stdin.write(f"{code}\n".encode())

    def answer(self, within_s=60):
        return (
            self.process.stdout.readline().strip()
            if select.select([self.process.stdout], [], [], within_s)[0]
            else None
        )

    def ask(self, code, within_s=60):
        self.send(code)
        return self.answer(within_s)


@pytest.fixture
def members(tmp_path):
    command, pipes = [sys.executable, "-c", MEMBER, tmp_path], {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with contextlib.ExitStack() as stack:
        found = [Member(stack.enter_context(subprocess.Popen(command, cwd=ROOT, bufsize=0, **pipes))) for _ in range(2)]
        for member in found:
            stack.callback(member.process.kill)
            assert member.ask("1")
        yield found


@pytest.mark.parametrize(
    ("held", "wanted"), [("LEASE.acquire()", "LEASE.acquire()"), ("LEASE.acquire()", SHARE), (SHARE, "LEASE.acquire()")]
)
def test_it_excludes_until_its_holder_is_killed_and_the_wait_is_not_on_the_clock(members, held, wanted):
    holder, waiter = members
    assert holder.ask(held) and waiter.ask("(began := LEASE.clock())")
    assert not waiter.ask(wanted, within_s=0.5)
    holder.process.kill()
    assert waiter.answer()
    assert waiter.ask("LEASE.clock() - began < LEASE.waited_s") == b"True"


@pytest.mark.parametrize("giving_up", ["LEASE.release()", "(scope := LEASE.released()).__enter__()"])
def test_a_holder_lets_go_but_not_from_another_thread(members, giving_up):
    holder, waiter = members
    assert holder.ask("LEASE.acquire()")
    assert holder.ask("(thread := threading.Thread(target=LEASE.release)).start() or thread.join()")
    assert not waiter.ask("LEASE.acquire()", within_s=0.3)
    assert holder.ask(giving_up) and waiter.answer()


def test_processes_start_side_by_side_and_a_figure_is_measured_once(members):
    assert [member.ask(SHARE) for member in members] == [b"None"] * 2
    for number, member in enumerate(members):
        member.send(f"LEASE.calibrated('figure', lambda: {number}), scope.__exit__(None, None, None)")
    assert members[0].answer() == members[1].answer() is not None
