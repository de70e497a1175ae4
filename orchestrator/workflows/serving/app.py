"""The service's routes, and what guards them."""

import base64
import contextlib
import secrets
import sqlite3
from typing import Annotated, Any

from fastapi import Depends, FastAPI, Path, Query, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.security import HTTPBearer
from starlette.types import ASGIApp, Receive, Scope, Send

from orchestrator import __version__
from orchestrator.errors import UserError
from orchestrator.workflows.serving import kernelgym
from orchestrator.workflows.serving.backlog import Backlog, SubmissionReply, SubmissionRequest

Wait = Annotated[float, Query(ge=0, le=3600, description="Seconds to wait for the result before answering `pending`")]


def create_app(backlog: Backlog, token: str, task_keys: sqlite3.Connection, max_bytes: int) -> FastAPI:
    app = FastAPI(
        title="Kernel orchestrator",
        version=__version__,
        max_body_size=max_bytes,
        dependencies=[Depends(HTTPBearer(auto_error=False))],  # This only documents what `_RequireToken` enforces.
        exception_handlers={UserError: _unusable, RequestValidationError: _invalid},
        redoc_url=None,
    )
    app.add_middleware(_RequireToken, token=token)

    @app.post("/submissions")
    async def submit(submission: SubmissionRequest, wait: Wait = 0) -> SubmissionReply:
        """Answers 429 if the queue is full. Sending the same submission again costs nothing."""
        return (await backlog.replies(await backlog.admit([submission]), wait))[0]

    @app.post("/submissions/batch")
    async def submit_batch(submissions: list[SubmissionRequest], wait: Wait = 0) -> list[SubmissionReply]:
        """Takes all of them or none, and answers in their order."""
        return await backlog.replies(await backlog.admit(submissions), wait)

    @app.get("/submissions/{key}")
    async def poll(key: Annotated[str, Path(pattern=r"^\w{1,64}$")], wait: Wait = 0) -> SubmissionReply:
        return (await backlog.replies([key], wait))[0]

    @app.get("/health")
    async def health() -> dict[str, Any]:
        """Answers 503 once the pool or the lake is lost."""
        backlog.require_service()
        facts = {"gpu": backlog.service.environment.gpu_name, "sandbox": backlog.service.config.sandbox.enabled}
        return {"status": "healthy", "pending": len(backlog), "max_queue": backlog.limit, **facts}

    app.include_router(kernelgym.routes(backlog, task_keys))
    return app


class _RequireToken:
    """Before any body is read. A client that can set only a URL, or a browser, sends the token as a password."""

    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app, self._token = app, token.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scheme, _, given = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        if scheme.lower() == b"basic":
            with contextlib.suppress(ValueError):
                given = base64.b64decode(given).partition(b":")[2]
        if secrets.compare_digest(given, self._token):
            await self._app(scope, receive, send)
        else:
            detail = "Send the service's token as `Authorization: Bearer TOKEN`, or as in http://user:TOKEN@host:port."
            refusal = JSONResponse({"detail": detail}, 401, {"WWW-Authenticate": 'Basic realm="orchestrator"'})
            await refusal(scope, receive, send)


async def _unusable(request: Request, error: UserError) -> JSONResponse:
    return JSONResponse({"detail": str(error).encode(errors="replace").decode()}, 422)


async def _invalid(request: Request, error: RequestValidationError) -> JSONResponse:
    """FastAPI's own reply would send the sources back."""
    found = (f"{'.'.join(map(str, one['loc']))}: {one['msg']}" for one in error.errors()[:10])
    return await _unusable(request, UserError("; ".join(found)))
