"""Starts the service: first what can fail at once, then the pool, and then uvicorn."""

import contextlib
import hashlib
import ipaddress
import logging
import os
import re
import secrets
import socket
import sqlite3
from collections.abc import Callable
from pathlib import Path

import uvicorn

from orchestrator.config import Config
from orchestrator.errors import UserError
from orchestrator.lake.store import Store
from orchestrator.platform.paths import state_folder
from orchestrator.workflows.evaluation.service import EvaluationService
from orchestrator.workflows.serving.app import create_app
from orchestrator.workflows.serving.backlog import Backlog

log = logging.getLogger(__name__)

_KEEP_ALIVE_S = 75  # Longer than clients keep an idle connection, or they would send on one that is being closed.


def serve(
    config: Config,
    address: tuple[str, int],
    token_file: Path,
    max_queue: int,
    max_bytes: int,
    ready: Callable[[str], None],
) -> None:
    """Runs until a signal. `ready` is given the service's URL."""
    config.sandbox.require_hidden(token_file, "The token")
    token = _token_in(token_file)
    with _listen(*address) as listener, contextlib.closing(_task_keys(config)) as task_keys:
        host, port = listener.getsockname()[:2]
        if not ipaddress.ip_address(host).is_loopback:
            log.warning("Other machines can reach this service, and HTTP hides neither the token nor the sources.")
        with EvaluationService(config) as service:
            backlog = Backlog(service, max_queue)
            settings = uvicorn.Config(
                create_app(backlog, token, task_keys, max_bytes),
                lifespan="off",
                ws="none",
                log_level="warning",
                timeout_keep_alive=_KEEP_ALIVE_S,
                timeout_graceful_shutdown=10,
            )
            ready(f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}")
            _Server(settings, backlog).run([listener])


class _Server(uvicorn.Server):
    def __init__(self, settings: uvicorn.Config, backlog: Backlog) -> None:
        super().__init__(settings)
        self._backlog = backlog

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await self._backlog.stop()
        await super().shutdown(sockets)


def _listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError, TypeError) as error:
        raise UserError(f"Cannot listen on {host}, port {port} ({error}). Choose with --host and --port.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Or a reply's body waits 40 ms behind its head.
    return listener


def _token_in(file: Path) -> str:
    """A file that does not exist is made, for its owner alone."""
    try:
        if not file.exists():
            file.parent.mkdir(parents=True, exist_ok=True)
            with os.fdopen(os.open(file, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as new:
                new.write(secrets.token_hex(24))
        token = file.read_text(errors="replace").strip()
    except OSError as error:
        raise UserError(
            f"Cannot use the token file {file}: {error.strerror}. Name another with --token-file."
        ) from None
    if not re.fullmatch(r"[!-~]{16,}", token):
        raise UserError(f"{file} must hold one word of at least 16 ASCII characters. Delete it to get a new token.")
    return token


def _task_keys(config: Config) -> sqlite3.Connection:
    """The key of each of KernelGYM's task ids, for this lake."""
    file = state_folder() / f"tasks-{hashlib.sha256(Store(config.lake.uri).root.encode()).hexdigest()[:16]}.sqlite"
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        connection = sqlite3.connect(file)
        connection.execute("PRAGMA synchronous = OFF")  # It survives the service's death, and never waits for a disk.
        connection.execute("CREATE TABLE IF NOT EXISTS tasks (id TEXT PRIMARY KEY, key TEXT) WITHOUT ROWID")
    except (OSError, sqlite3.Error) as error:
        raise UserError(f"Cannot use {file}: {error}. Delete it, or set XDG_STATE_HOME.") from None
    return connection
