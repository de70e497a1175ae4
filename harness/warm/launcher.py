"""Hands its arguments, environment and streams to the server, passes signals on to the fork, and ends as that does.

It uses built-in modules alone: `socket`, `signal` and `json` would treble its cost.
"""

import _signal
import _socket
import marshal
import os
import sys

FORWARDED = {_signal.SIGINT, _signal.SIGTERM, _signal.SIGHUP, _signal.SIGQUIT, _signal.SIGUSR1, _signal.SIGUSR2}


def launch(folder, arguments):
    blocked = _signal.pthread_sigmask(_signal.SIG_BLOCK, FORWARDED)
    # The listing shows its own descriptor too, which is closed by now.
    listed = os.listdir("/proc/self/fd")  # noqa: PTH208
    descriptors = [int(name) for name in listed if os.path.lexists(f"/proc/self/fd/{name}")]
    request = marshal.dumps((os.getpid(), arguments, dict(os.environ), descriptors, blocked))
    server = _socket.socket(_socket.AF_UNIX)
    server.connect(f"{folder}/socket")
    rights = b"".join(number.to_bytes(4, sys.byteorder) for number in descriptors)
    server.sendmsg([len(request).to_bytes(4)], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, rights)])
    server.sendall(request)

    if not (fork := receive(server)):
        _signal.pthread_sigmask(_signal.SIG_SETMASK, blocked)
        os.execv(sys.executable, [sys.executable, *arguments])
    for number in descriptors:  # Whoever reads from the fork must see the end when the fork closes its stream.
        os.close(number)
    for number in FORWARDED:
        _signal.signal(number, lambda number, frame: os.kill(fork, number))
    _signal.pthread_sigmask(_signal.SIG_SETMASK, ())

    if (code := receive(server)) < 0:
        if -code != _signal.SIGKILL:
            _signal.signal(-code, _signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    os._exit(code)


def receive(server):
    if not (answer := server.recv(4, _socket.MSG_WAITALL)):
        sys.exit("The tests' fork server has gone.")
    return int.from_bytes(answer, signed=True)


if __name__ == "__main__":
    launch(sys.argv[1], sys.argv[2:])
