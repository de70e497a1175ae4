"""KernelGYM's requests and replies. Its client posts a task, and then asks for its status and result by the task's id.

The id only names the latest submission that was sent with it. Results go by content, so none can be stale.
"""

import sqlite3
from typing import Any, Literal

from fastapi import APIRouter, HTTPException
from pydantic import BaseModel, Field

from orchestrator.records import Evaluation, Status
from orchestrator.workflows.serving.backlog import Backlog, SubmissionReply, SubmissionRequest

_ERROR_CODES = {
    Status.INCORRECT: "CORRECTNESS_ERROR",
    Status.TIMEOUT: "TIMEOUT_ERROR",
    Status.ERROR: "RUNTIME_ERROR",
    Status.CRASHED: "RUNTIME_ERROR",
}


class GymTask(BaseModel):
    """Other fields, such as `timeout` and `num_correct_trials`, are ignored: the service's own settings decide."""

    task_id: str = Field(min_length=1, max_length=100)
    reference_code: str
    kernel_code: str
    entry_point: str = Field("Model", pattern=r"^[A-Za-z_]\w*$")
    # Any other value asks for something else than is measured, so it is refused.
    workflow: Literal["kernelbench"] | None = None
    reference_backend: Literal["pytorch", ""] | None = None

    def submission(self) -> SubmissionRequest:
        if self.entry_point == "Model":
            return SubmissionRequest(problem=self.reference_code, solution=self.kernel_code)
        return SubmissionRequest(
            problem=f"{self.reference_code}\n\nclass Model({self.entry_point}): pass\n",
            solution=f"{self.kernel_code}\n\nclass ModelNew({self.entry_point}New): pass\n",
        )


class GymBatch(BaseModel):
    batch_id: str = Field(max_length=200)
    tasks: list[GymTask]


class GymReply(BaseModel):
    task_id: str
    status: Literal["processing", "completed", "failed"]
    compiled: bool | None = None
    correctness: bool | None = None
    decoy_kernel: bool | None = None
    reference_runtime: float | None = Field(default=None, description="In milliseconds, or -1")
    kernel_runtime: float | None = Field(default=None, description="In milliseconds, or -1")
    speedup: float | None = None
    metadata: dict[str, Any] | None = None
    error_message: str | None = None
    error_code: str | None = None
    processing_time: float | None = None


class GymBatchReply(BaseModel):
    batch_id: str
    total_tasks: int
    completed_tasks: int
    failed_tasks: int
    results: list[GymReply]
    batch_status: Literal["completed"] = "completed"


def routes(backlog: Backlog, task_keys: sqlite3.Connection) -> APIRouter:
    router = APIRouter(tags=["KernelGYM"])

    async def evaluated(tasks: list[GymTask]) -> list[GymReply]:
        keys, ids = await backlog.admit([task.submission() for task in tasks]), [task.task_id for task in tasks]
        with task_keys:
            task_keys.executemany("REPLACE INTO tasks VALUES (?, ?)", zip(ids, keys, strict=True))
        return list(map(_translated, ids, await backlog.replies(keys, None)))

    @router.post("/evaluate")
    async def evaluate(task: GymTask) -> GymReply:
        return (await evaluated([task]))[0]

    @router.post("/evaluate/batch")
    async def evaluate_batch(batch: GymBatch) -> GymBatchReply:
        results = await evaluated(batch.tasks)
        failed = sum(result.status == "failed" for result in results)
        counts = {"total_tasks": len(results), "completed_tasks": len(results) - failed, "failed_tasks": failed}
        return GymBatchReply.model_validate({"batch_id": batch.batch_id, "results": results, **counts})

    @router.get("/status/{task_id:path}")
    @router.get("/results/{task_id:path}")
    async def task_result(task_id: str) -> GymReply:
        if not (key := task_keys.execute("SELECT key FROM tasks WHERE id = ?", [task_id]).fetchone()):
            raise HTTPException(404, "There is no such task.")
        return _translated(task_id, *await backlog.replies(key, 0))

    return router


def _translated(task_id: str, reply: SubmissionReply) -> GymReply:
    """As in KernelGYM, a kernel that is wrong or raises has completed. One that does not build or end has failed."""
    if not (result := reply.result):
        return GymReply(task_id=task_id, status="processing")
    ran = result.compiled and result.status in (Status.PASSED, Status.INCORRECT, Status.ERROR)
    is_decoy = result.passed and result.custom_kernel is False
    return GymReply(
        task_id=task_id,
        status="completed" if ran else "failed",
        compiled=result.compiled,
        correctness=result.passed,
        decoy_kernel=is_decoy,
        reference_runtime=result.reference_us / 1e3 if result.reference_us else -1.0,
        kernel_runtime=result.candidate_us / 1e3 if result.candidate_us else -1.0,
        speedup=result.speedup if result.passed and result.speedup and not is_decoy else 0.0,
        metadata={
            "key": reply.key,
            "feedback": result.feedback,
            "custom_kernel_cuda_time_in_profiling_us": (result.custom_share or 0.0) * (result.candidate_us or 0.0),
            "total_kernel_run_time_in_profiling_us": result.candidate_us or 0.0,
        },
        error_message=None if result.passed else result.feedback,
        error_code=_error_code(result),
        processing_time=result.seconds.get("total"),
    )


def _error_code(result: Evaluation) -> str | None:
    if result.passed:
        return None
    if not result.compiled and result.status is Status.ERROR:
        return "COMPILATION_ERROR"
    return _ERROR_CODES.get(result.status, "SYSTEM_ERROR")
