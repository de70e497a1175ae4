"""Each guard is tried on a file, a server or a process that the test makes. The same step is seen to work outside."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from harness.helpers import ROOT
from orchestrator.errors import UserError
from orchestrator.platform import sandbox
from orchestrator.platform.sandbox import Sandbox

pytestmark = pytest.mark.skipif(bool(sandbox.why_unsupported()), reason="this machine cannot confine a process")

PROGRAM = """
import ctypes, fcntl, mmap, os, resource, shutil, signal, socket, subprocess, sys, tempfile, threading, time
from pathlib import Path
import landlockpy
from orchestrator.platform.gpu_lease import LEASE, lease_files
from orchestrator.platform.sandbox import Sandbox
top = Path({top!r})
{before}
if {confined}:
    Sandbox(disk_gb=0.01, read=[str(top / "shared")]).confine(Path.cwd(), *lease_files(top), [])
"""


@pytest.fixture
def start(tmp_path):
    processes = []

    def started(code, confined=True, before=""):
        (scratch := tmp_path / f"scratch{len(processes)}").mkdir()
        program = PROGRAM.format(top=str(tmp_path), confined=confined, before=before) + textwrap.dedent(code)
        streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        options = {"cwd": scratch, "env": os.environ | {"PYTHONPATH": str(ROOT)}, "start_new_session": True}
        processes.append(subprocess.Popen([sys.executable, "-c", program], **streams, **options))
        return processes[-1]

    yield started
    for process in processes:
        if process.returncode is None:
            os.killpg(process.pid, signal.SIGKILL)
            process.communicate()


@pytest.fixture
def working(start):
    """Which of the statements raise no OSError."""

    def run(statements, **options):
        code = f"""
            for statement in {statements!r}:
                with __import__("contextlib").suppress(OSError):
                    exec(statement)
                    print(statement)
        """
        process = start(code, **options)
        printed = process.communicate()[0]
        assert process.returncode == 0
        return printed.splitlines()

    return run


def test_the_users_files_can_be_neither_read_nor_changed(tmp_path, working):
    for name in ("mine/secret", "mine/old", "shared/header", "lease"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("text")
    mode = (tmp_path / "mine/secret").stat().st_mode
    refused = [
        "(top / 'mine/secret').read_text()",
        "os.listdir(top / 'mine')",
        "os.symlink(top / 'mine/secret', 'soft'); open('soft')",
        "os.link(top / 'mine/secret', 'hard')",
        "open(f'/proc/self/root{top}/mine/secret')",
        "(top / 'mine/new').write_text('')",
        "os.truncate(top / 'mine/secret', 0)",
        "os.open(top / 'shared/header', os.O_RDONLY | os.O_TRUNC)",
        "os.chown(top / 'mine/secret', -1, os.getgid())",
        "os.unlink(top / 'mine/old')",
    ]
    allowed = ["(top / 'shared/header').read_text()", "fcntl.flock(open(top / 'lease', 'a'), fcntl.LOCK_SH)"]
    ignored = ["os.chmod(top / 'mine/secret', 0o777)"]
    assert working(refused + allowed + ignored) == allowed + ignored
    assert (tmp_path / "mine/secret").stat().st_mode == mode
    assert working(refused + ignored, confined=False) == refused + ignored


def test_no_server_can_be_reached(tmp_path, working):
    unix, stream, datagram = socket.AF_UNIX, socket.SOCK_STREAM, socket.SOCK_DGRAM
    places = [(socket.AF_INET, ("127.0.0.1", 0)), (unix, "/proc/self/fd/{folder}/{kind}"), (unix, "")]
    folder, statements = os.open(tmp_path, os.O_PATH), []  # A socket's path has to be short.
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, folder)
        for family, place in places:
            for kind in (stream, datagram):
                server = stack.enter_context(socket.socket(family, kind))
                server.bind(place.format(folder=folder, kind=kind) if family == unix else place)
                address = f"../{kind}" if "/" in place else server.getsockname()
                if kind == stream:
                    server.listen()
                call = f"connect({address!r})" if kind == stream else f"sendto(b'.', {address!r})"
                statements.append(f"socket.socket({family}, {kind}).{call}")
        statements.append(f"socket.socketpair(type={datagram})[0].sendto(b'.', '../{datagram}')")
        as_cuda_does = "own = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET); own.bind(''); own.listen()"
        assert working([*statements, as_cuda_does]) == [as_cuda_does]
        assert working(statements, confined=False) == statements


@pytest.mark.parametrize("abi", [None, 4], ids=["this kernel", "before Linux 6.12"])
def test_another_process_can_be_neither_signalled_nor_inspected(start, working, abi):
    other = start("print(flush=True); input()", confined=False)
    other.stdout.readline()
    statements = [
        f"os.kill({other.pid}, signal.SIGCONT)",
        f"os.killpg({other.pid}, signal.SIGCONT)",
        f"signal.pidfd_send_signal(os.pidfd_open({other.pid}), signal.SIGCONT)",
        f"open('/proc/{other.pid}/environ').read()",
        f"open('/proc/{other.pid}/cmdline').read()",
        f"os.readlink('/proc/{other.pid}/cwd')",
        f"resource.prlimit({other.pid}, resource.RLIMIT_CORE, (0, 0))",
        f"os.setpriority(os.PRIO_PROCESS, {other.pid}, 19)",
    ]
    own = "os.kill(os.getpid(), signal.SIGCONT); os.nice(1)"
    before = f"landlockpy._syscall.abi_version = lambda: {abi}" if abi else ""
    assert working([*statements, own], before=before) == [own]
    assert working(statements, confined=False) == statements


def test_it_has_no_capabilities_and_neither_have_its_programs(start):
    code = "print(subprocess.check_output(['cat', f'/proc/{os.getpid()}/status'], text=True))"
    assert "CapPrm:\t0000000000000000" in (status := start(code).communicate()[0])
    assert "NoNewPrivs:\t1" in status


def test_it_builds_and_loads_code_in_caches_of_its_own(tmp_path, start):
    code = """
        Path("add.c").write_text("#include <stdint.h>\\nint32_t add(int32_t a, int32_t b) { return a + b; }")
        subprocess.run(["cc", "-shared", "add.c", "-o", "add.so"], check=True, process_group=0)
        os.replace(shutil.copy2("add.so", tempfile.mkdtemp()), "moved.so")
        print(Path(f"/proc/self/task/{os.getpid()}/comm").write_text("cuda"))
        reserved = mmap.mmap(-1, 1 << 44, mmap.MAP_PRIVATE, prot=0)
        print(ctypes.CDLL("./moved.so").add(2, 3), os.environ["TRITON_CACHE_DIR"], os.environ["TORCH_EXTENSIONS_DIR"])
    """
    named, total, *caches = start(code).communicate()[0].split()
    assert (named, total) == ("4", "5")
    assert [Path(cache).parent for cache in caches] == [tmp_path / "scratch0"] * 2


@pytest.mark.parametrize(
    ("code", "limit"),
    [
        ("held = b'x' * (80 << 20)", "memory_gb"),
        ("held = mmap.mmap(-1, 80 << 20); held[::4096] = bytes(20480)", "memory_gb"),
        ("[subprocess.Popen(['sleep', '60'], start_new_session=True) for _ in range(9)]", "processes"),
        ("[threading.Thread(target=time.sleep, args=(60,)).start() for _ in range(9)]", "processes"),
        ("os.mkdir('a'); [Path(f'a/{n}').write_bytes(bytes(4 << 20)) for n in range(3)]", "disk_gb"),
        ("held = [tempfile.TemporaryFile() for _ in range(3)]; [f.write(bytes(4 << 20)) for f in held]", "disk_gb"),
    ],
)
def test_a_limit_that_is_passed_is_named(tmp_path, start, code, limit):
    process = start(f"print(flush=True); input()\n{code}\nprint(flush=True); input()")
    limits = Sandbox(memory_gb=0.06, disk_gb=0.01, processes=8)
    process.stdout.readline()
    assert limits.exceeded(process.pid, tmp_path) is None
    print(file=process.stdin, flush=True)
    process.stdout.readline()
    assert f"sandbox.{limit}=" in limits.exceeded(process.pid, tmp_path)


def test_it_reads_the_leases_figures_and_leaves_none(tmp_path, start):
    (tmp_path / "known.json").write_text("1")
    code = "LEASE.join(top, int, str); print([LEASE.calibrated(name, lambda: 2) for name in ('known', 'new')])"
    assert start(code).communicate()[0] == "[1, 2]\n"
    assert not list(tmp_path.glob("new*"))


def test_no_single_file_outgrows_the_disk_limit(working):
    small, large = (f"Path('file').write_bytes(bytes({size} << 20))" for size in (8, 16))
    assert working([small, large]) == [small]


def test_a_process_with_a_thread_is_refused(start, capfd):
    process = start("print('ran')", before="threading.Thread(target=time.sleep, args=(60,), daemon=True).start()")
    assert process.communicate()[0] == ""
    assert "has started a thread" in capfd.readouterr().err


def test_only_settings_of_libraries_are_kept():
    kept = {"PATH": "/bin", "CUDA_VISIBLE_DEVICES": "0", "TRITON_INTERPRET": "1", "LD_LIBRARY_PATH": "/lib"}
    names = "AWS_SECRET_ACCESS_KEY", "RAY_AUTH_TOKEN", "ORCHESTRATOR_TOKEN", "NVIDIA_API_KEY", "DATABASE", "https_proxy"
    assert sandbox.without_secrets(kept | dict.fromkeys(names, "secret")) == kept


def test_a_lake_that_submissions_could_read_is_refused(tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/nvcc").touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("HOME", str(tmp_path))
    Sandbox().require_hidden(tmp_path / "results", "The lake")
    with pytest.raises(UserError, match="which submissions can read"):
        Sandbox(read=[str(tmp_path)]).require_hidden(tmp_path / "results", "The lake")
    with pytest.raises(UserError, match="which submissions can read"):
        Sandbox().require_hidden(Path(sys.prefix, "results"), "The lake")
