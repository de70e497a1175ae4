"""Confines a process that is about to run other people's code, and all that it starts.

It is done in place, since a new interpreter under bubblewrap would have to import PyTorch again. Landlock guards files
and other processes, and seccomp what Landlock cannot. Memory, processes and disk are watched from outside: CUDA's
reservations of address space defeat RLIMIT_AS, root is exempt from RLIMIT_NPROC, and few users may make a cgroup.
"""

import contextlib
import ctypes
import errno
import fcntl
import functools
import os
import re
import resource
import shutil
import socket
import sys
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import psutil

from orchestrator.errors import UserError
from orchestrator.platform.paths import user_path

_PACKAGE = Path(__file__).resolve().parents[1]
_MIN_ABI, _SIGNAL_ABI = 3, 6  # Landlock guards truncation since Linux 6.2, and signals since 6.12.
_MAX_FILES = 20_000
_SYSTEM = (
    "/bin /sbin /lib /lib64 /nix/store /usr/bin /usr/sbin /usr/lib /usr/lib64 /usr/libexec /usr/include /usr/share "
    "/usr/local /etc/ld.so.cache /etc/localtime /etc/nsswitch.conf /etc/passwd /etc/group /dev/urandom /dev/random "
    "/sys/bus /sys/class /sys/devices /sys/module /sys/kernel/mm /sys/fs/cgroup /proc/self"
)
_DEVICES = ("null", "zero", "dxg", "nvidia*")
_KEPT_VARIABLE = re.compile(
    r"PATH|LANG|LC_\w+|TZ|CC|CXX|CPATH|\w+_INCLUDE_PATH|(LD_)?LIBRARY_PATH|MAX_JOBS|PYTHON(HOME|HASHSEED|USERBASE)"
    r"|(CUDA|CUBLAS|CUDNN|NVCC|NVIDIA|TORCH|TORCHINDUCTOR|PYTORCH|TRITON|OMP|MKL|OPENBLAS|ORCHESTRATOR)_\w+"
)
_SECRET_VARIABLE = re.compile(r"TOKEN|SECRET|PASSW|CREDENTIAL|KEY|AUTH|REDIS|_URL")
_PRIVATE_FOLDERS = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "CUDA_CACHE_PATH")

# System calls, by the error that they get.
_ANSWERS = {
    errno.EPERM: "ptrace process_vm_readv process_vm_writev process_madvise pidfd_getfd ioprio_set "
    "sched_setscheduler sched_setparam sched_setattr migrate_pages unshare setns bpf perf_event_open userfaultfd "
    "io_uring_setup keyctl add_key request_key syslog inotify_add_watch fanotify_init shmget shmat shmctl msgget "
    "msgsnd msgrcv msgctl semget semop semtimedop semctl mq_open mq_unlink chown fchown lchown fchownat setxattr "
    "lsetxattr fsetxattr removexattr lremovexattr fremovexattr",
    # CUDA needs a Unix socket to listen on, and looks for the MPS daemon's. Ray's and the fork server's are such too.
    errno.ENOENT: "connect",
    # The C library falls back on calls whose arguments can be seen, or whose work is slow enough to be watched.
    errno.ENOSYS: "clone3",
    errno.EOPNOTSUPP: "fallocate",
    # These succeed and do nothing, since builds make them. Landlock does not guard modes, and all must stay in one
    # process group, to be counted and killed together.
    0: "chmod fchmod fchmodat setsid setpgid",
}
_NEWER_CALLS = range(451, 512)  # Since Linux 6.5, such as fchmodat2. They have these numbers on every architecture.
_SIGNAL_CALLS = "kill tkill tgkill rt_sigqueueinfo rt_tgsigqueueinfo pidfd_open"
_CLONE_NEWUSER, _PR_SET_PDEATHSIG, _PR_SET_DUMPABLE, _F_SETOWN_EX = 0x10000000, 1, 4, 15
_FIOSETOWN, _SIOCSPGRP, _CAPABILITY_VERSION, _INT = 0x8901, 0x8902, 0x20080522, 0xFFFFFFFF


@dataclass(frozen=True)
class Sandbox:
    enabled: bool = True  # false runs submissions with all of your rights. Sweeps never have a sandbox
    memory_gb: float | None = None  # A submission's limit on host memory. null means half of the node's
    disk_gb: float = 4.0  # A submission's limit on files
    processes: int = 512  # A submission's limit on processes and threads
    read: list[str] = field(default_factory=list)  # More folders that it may read, such as CUTLASS's headers

    def checked(self, lake: Path | None) -> "Sandbox | None":
        """On the driver: what to send to the workers, which is None for no sandbox."""
        if not self.enabled:
            return None
        require_support()
        folders = [user_path(folder).absolute() for folder in self.read]
        if missing := [folder for folder in folders if not folder.exists()]:
            raise UserError(f"sandbox.read names {missing[0]}, which does not exist.")
        checked = replace(self, read=list(map(str, folders)))
        if lake:
            checked.require_hidden(lake, "The lake")
        return checked

    def require_hidden(self, path: Path, what: str) -> None:
        for folder in self._readable() if self.enabled else ():
            if path.resolve().is_relative_to(user_path(folder).resolve()):
                raise UserError(f"{what} is inside {folder}, which submissions can read. Put it elsewhere.")

    def confine(self, scratch: Path, read: list[Path], write: list[Path], listed: list[Path]) -> None:
        """Confines this process for good. It has to lead a process group, and have no other thread.

        `scratch` becomes its home. It may also read `read`, write to the files `write`, and see names under `listed`.
        """
        require_support()
        if psutil.Process().num_threads() > 1:
            raise UserError("The sandbox cannot confine a process that has started a thread.")
        readable = [*self._readable(), *read]
        _move_into(scratch)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if resource.getrlimit(resource.RLIMIT_FSIZE)[1] == resource.RLIM_INFINITY:
            resource.setrlimit(resource.RLIMIT_FSIZE, (int(min(self.disk_gb, 1e6) * 2**30),) * 2)
        _restrict_files(scratch, readable, write, listed)
        _restrict_calls()
        _drop_capabilities()

    def exceeded(self, pid: int, folder: Path) -> str | None:
        """From outside: which limit a confined process and those that it started have passed, if any."""
        tasks = memory = 0
        files: list[os.stat_result] = []
        for member in _group(pid):
            with contextlib.suppress(psutil.Error, OSError):  # It has ended.
                process = psutil.Process(member)
                tasks, memory = tasks + process.num_threads(), memory + _memory_of(member)
                files += _deleted_files(member)
            if tasks > self.processes:
                return f"started more than sandbox.processes={self.processes} processes and threads"
        memory_gb = self.memory_gb or psutil.virtual_memory().total / 2**31
        if memory > memory_gb * 2**30:
            return f"used more than sandbox.memory_gb={memory_gb:.3g} of the host's memory"
        try:
            for file in _files_under(folder):
                files.append(file)
                if len(files) > _MAX_FILES:
                    return f"made more than {_MAX_FILES:,} files"
        except OSError:
            return "made a folder that cannot be read"
        if 512 * sum({(file.st_dev, file.st_ino): file.st_blocks for file in files}.values()) > self.disk_gb * 2**30:
            return f"wrote more than sandbox.disk_gb={self.disk_gb:g}"
        return None

    def _readable(self) -> list[Path]:
        """The system's programs, Python with its packages, the compilers, and what /proc says of the machine."""
        found = [sys.prefix, sys.base_prefix, os.environ.get("CUDA_HOME", "")]
        found += [entry for entry in sys.path if any(Path(entry).glob("*.dist-info"))]
        found += os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)
        tools = filter(None, map(shutil.which, ("nvcc", os.environ.get("CC", "gcc"), os.environ.get("CXX", "c++"))))
        installed = [*map(Path, found), *(Path(tool).resolve().parent.parent for tool in tools)]
        # A compiler in ~/bin must not open the home folder, nor a Python in /usr a project in /usr/src.
        broad = {Path("/usr"), *(Path.home() / ".local/share/_").parents}
        return [
            *map(Path, _SYSTEM.split()),
            *(path for path in Path("/proc").glob("[a-z]*") if not path.is_symlink()),
            *(path for path in installed if path.is_absolute() and path.resolve() not in broad),
            *map(Path, filter(None, [shutil.which("ninja"), *self.read])),
            _PACKAGE,
        ]


@functools.cache
def why_unsupported() -> str | None:
    """It loads the libraries too, so a fork of a process that has asked need not look for them again."""
    if sys.platform != "linux":
        return "it needs Linux"
    import landlockpy

    try:
        if landlockpy.abi_version() < _MIN_ABI:
            return "it needs Linux 6.2 or newer, with Landlock enabled"
    except OSError as error:
        return f"Landlock's system calls are refused ({error.strerror})"
    try:
        import pyseccomp
    except (OSError, RuntimeError):
        return "it needs libseccomp (apt install libseccomp2)"
    return None if pyseccomp.get_api() > 1 else "it needs a kernel with seccomp filters"


def require_support() -> None:
    if reason := why_unsupported():
        raise UserError(
            f"Submissions cannot be sandboxed on {socket.gethostname()}: {reason}. "
            "If you trust them, or the machine is disposable, set sandbox.enabled=false."
        )


def without_secrets(environment: Mapping[str, str]) -> dict[str, str]:
    """Only the settings of compilers and numerical libraries.

    A process has to be started with no more than these, since what it removes later stays in its memory.
    """
    kept = filter(_KEPT_VARIABLE.fullmatch, environment)
    return {name: environment[name] for name in kept if not _SECRET_VARIABLE.search(name)}


def _move_into(scratch: Path) -> None:
    """Every cache is its own, so that it can neither read another submission's builds nor plant one."""
    os.environ.update({name: str(scratch / name.lower()) for name in _PRIVATE_FOLDERS})
    os.environ.update(HOME=str(scratch), TMPDIR=str(scratch), USER="sandbox")
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # Its pool of processes would need /dev/shm.
    tempfile.tempdir = None
    os.chdir(scratch)
    # For the Pythons that it starts: this package may lie in a project's folder, which cannot even be listed.
    (scratch / "path").mkdir()
    (scratch / "path" / _PACKAGE.name).symlink_to(_PACKAGE)
    sys.path.append(str(scratch / "path"))


def _restrict_files(scratch: Path, read: list[Path], write: list[Path], listed: list[Path]) -> None:
    from landlockpy import AccessFS, Ruleset, Scope

    reading = AccessFS.READ_FILE | AccessFS.READ_DIR | AccessFS.EXECUTE
    writing = AccessFS.WRITE_FILE | AccessFS.TRUNCATE
    devices = [path for pattern in _DEVICES for path in Path("/dev").glob(pattern)]
    rules = [
        ([scratch], ~(AccessFS.MAKE_CHAR | AccessFS.MAKE_BLOCK)),
        (read, reading),
        ([*write, Path("/proc/self/task")], writing),  # CUDA names its threads there, and fails if it cannot.
        (devices, reading | writing | AccessFS.IOCTL_DEV),
        ([*listed, Path("/proc"), Path("/dev")], AccessFS.READ_DIR),
    ]
    with Ruleset(scoped=Scope.SIGNAL | Scope.ABSTRACT_UNIX_SOCKET) as ruleset:
        for paths, access in rules:
            for path in filter(os.path.exists, paths):
                if path.is_relative_to("/proc"):  # A rule is on an inode, and /proc forgets those that are not open.
                    os.open(path, os.O_PATH)
                ruleset.allow_path(path, access if path.is_dir() else access & ~AccessFS.READ_DIR)
        ruleset.restrict()


def _restrict_calls() -> None:
    import landlockpy
    import pyseccomp
    from pyseccomp import ERRNO, MASKED_EQ, NE, Arg

    refused = [
        ("socket", Arg(0, NE, socket.AF_UNIX)),
        ("socketpair", Arg(0, NE, socket.AF_UNIX)),
        # SOCK_DGRAM and SOCK_RAW, which can send to an address without `connect`.
        *((call, Arg(1, MASKED_EQ, 0xE, socket.SOCK_DGRAM)) for call in ("socket", "socketpair")),
        ("clone", Arg(0, MASKED_EQ, _CLONE_NEWUSER, _CLONE_NEWUSER)),
        ("prlimit64", Arg(0, NE, 0)),
        ("setpriority", Arg(0, NE, os.PRIO_PROCESS)),
        ("setpriority", Arg(1, NE, 0)),
        *(("prctl", Arg(0, MASKED_EQ, _INT, option)) for option in (_PR_SET_PDEATHSIG, _PR_SET_DUMPABLE)),
    ]
    calls = pyseccomp.SyscallFilter(pyseccomp.ALLOW)
    if landlockpy.abi_version() < _SIGNAL_ABI:  # Then it may signal only itself, and not even its own children.
        refused += [(call, Arg(0, NE, os.getpid())) for call in _SIGNAL_CALLS.split()]
        refused += [("fcntl", Arg(1, MASKED_EQ, _INT, command)) for command in (fcntl.F_SETOWN, _F_SETOWN_EX)]
        refused += [("ioctl", Arg(1, MASKED_EQ, _INT, command)) for command in (_FIOSETOWN, _SIOCSPGRP)]
        calls.add_rule(ERRNO(errno.ENOSYS), "pidfd_send_signal")
    for call, condition in refused:
        calls.add_rule(ERRNO(errno.EPERM), call, condition)
    for code, names in _ANSWERS.items():
        for call in names.split():
            calls.add_rule(ERRNO(code), call)
    for number in _NEWER_CALLS:
        calls.add_rule(ERRNO(errno.ENOSYS), number)
    calls.load()


def _drop_capabilities() -> None:
    """Root's. No program regains them, since Landlock has set no_new_privs."""
    header, sets = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION, 0), (ctypes.c_uint32 * 6)()
    if ctypes.CDLL(None, use_errno=True).capset(header, sets):
        raise UserError(f"The sandbox cannot drop capabilities: {os.strerror(ctypes.get_errno())}.")


def _group(leader: int) -> Iterator[int]:
    for pid in psutil.pids():
        with contextlib.suppress(OSError):
            if os.getpgid(pid) == leader:
                yield pid


def _memory_of(pid: int) -> int:
    """Without mapped files, which the system can drop, and which every fork would count again."""
    status = Path(f"/proc/{pid}/status").read_bytes()
    return 1024 * sum(map(int, re.findall(rb"(?m)^(?:RssAnon|RssShmem|VmSwap):\s*(\d+)", status)))


def _deleted_files(pid: int) -> Iterator[os.stat_result]:
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(OSError):
            if not (file := descriptor.stat()).st_nlink:
                yield file


def _files_under(folder: Path) -> Iterator[os.stat_result]:
    folders = [str(folder)]
    while folders:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError), os.scandir(folders.pop()) as entries:
            for entry in entries:
                with contextlib.suppress(FileNotFoundError):
                    yield entry.stat(follow_symlinks=False)
                if entry.is_dir(follow_symlinks=False):
                    folders.append(entry.path)
