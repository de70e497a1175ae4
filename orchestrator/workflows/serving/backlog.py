"""The submissions that the service has taken and not yet answered. Finished ones are only in the lake."""

import asyncio
from collections.abc import Sequence
from typing import Literal

from fastapi import HTTPException
from pydantic import BaseModel, ConfigDict, Field

from orchestrator.records import Evaluation
from orchestrator.workflows.evaluation.service import EvaluationService


class SubmissionRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    problem: str | dict[str, str] = Field(description="Its source, its files by name, or an aten operator's name")
    solution: str | dict[str, str] = Field(description="Its source, or its files by name")
    name: str | None = Field(default=None, max_length=200, description="Which problem, if the source defines several")


class SubmissionReply(BaseModel):
    key: str = Field(description="The same for the same sources and settings")
    state: Literal["pending", "done"]
    result: Evaluation | None = None


class Backlog:
    """Call it on the event loop. Whatever may read the lake runs in a thread, and a waiting client holds none."""

    def __init__(self, service: EvaluationService, limit: int) -> None:
        self.limit, self.service, self._admitting, self._is_stopping = limit, service, asyncio.Lock(), False
        self._pending: dict[str, asyncio.Future[Evaluation]] = {}

    def __len__(self) -> int:
        return len(self._pending)

    def require_service(self) -> None:
        if self.service.failure or self._is_stopping:
            raise HTTPException(503, self.service.failure or "The service is stopping.")

    async def stop(self) -> None:
        """The clients that are waiting get a 503, which tells them to try again."""
        async with self._admitting:
            self._is_stopping = True
        for future in list(self._pending.values()):
            future.cancel()

    async def admit(self, submissions: Sequence[SubmissionRequest]) -> list[str]:
        """Takes all of them or none, and returns their keys. One that is stored or under way needs no room."""
        sources = [(one.problem, one.solution, one.name) for one in submissions]
        keys = await asyncio.to_thread(lambda: [self.service.key(*one) for one in sources])
        async with self._admitting:
            self.require_service()
            others = {key: one for key, one in zip(keys, sources, strict=True) if key not in self._pending}
            new = await asyncio.to_thread(lambda: [key for key in others if not self.service.stored_verdict(key)])
            if len(new) > self.limit:
                raise HTTPException(413, f"The batch is larger than the queue, which holds {self.limit} submissions.")
            if len(new) + len(self) > self.limit:
                message = f"The queue has room for {self.limit - len(self)} more submissions. Try again later."
                raise HTTPException(429, message, {"Retry-After": "1"})
            for key in new:
                future = await asyncio.to_thread(self.service.submit, *others[key])
                self._pending[key] = asyncio.wrap_future(future)
                self._pending[key].add_done_callback(lambda done, key=key: self._forget(key))  # type: ignore[misc]
        return keys

    async def replies(self, keys: Sequence[str], wait_s: float | None) -> list[SubmissionReply]:
        """Once all are done, or after `wait_s`. A client that hangs up cancels nothing."""
        futures = {key: self._pending[key] for key in keys if key in self._pending}
        if futures:
            await asyncio.wait(futures.values(), timeout=wait_s)
        return [await self._reply(key, futures.get(key)) for key in keys]

    async def _reply(self, key: str, future: asyncio.Future[Evaluation] | None) -> SubmissionReply:
        if future is None:
            if result := await asyncio.to_thread(self.service.lookup, key):
                return SubmissionReply(key=key, state="done", result=result)
            self.require_service()
            raise HTTPException(404, "There is no such submission. If the service was restarted, submit it again.")
        if not future.done():
            return SubmissionReply(key=key, state="pending")
        if future.cancelled() or future.exception():
            self.require_service()
        return SubmissionReply(key=key, state="done", result=future.result())

    def _forget(self, key: str) -> None:
        if not (future := self._pending.pop(key)).cancelled():
            future.exception()  # Or asyncio logs it, once for each submission that nobody was waiting for.
