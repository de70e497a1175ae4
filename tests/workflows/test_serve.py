"""`serve` as its clients see it. The sandbox is tried only on files and servers that the test makes."""

import re
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from harness.helpers import ONE_CPU, ROOT, finish, rows, wait_until
from harness.service import COPY, PROBLEM, SOLUTION, WRONG, Service
from orchestrator.platform import sandbox

CONFINED = not sandbox.why_unsupported()
SETTINGS = (*ONE_CPU, "cluster.engines=2", f"sandbox.enabled={CONFINED}", "sandbox.processes=20")
needs_sandbox = pytest.mark.skipif(not CONFINED, reason="this machine cannot confine a process")
pytestmark = pytest.mark.xdist_group("serve")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("serve")


@pytest.fixture(scope="module")
def service(folder):
    limits = "--max-queue=4", "--max-request-mb=1"
    # A warm process's /proc/self/environ is that of the tests, whatever it was started with.
    started = Service(folder, *limits, *SETTINGS, env={"DATABASE": "secret"}, cold=True)
    yield started
    with ThreadPoolExecutor() as client:  # A stop does not wait for a submission, and tells its client to try again.
        waiting = client.submit(started.call, "/evaluate", task("last", "import time; time.sleep(600)"))
        wait_until(lambda: started.call("/status/last").ok)
        started.process.terminate()
    assert (waiting.result().status_code, finish(started.process, timeout=60).returncode) == (503, 130)


def submission(solution):
    return {"problem": PROBLEM, "solution": solution}


def task(task_id, solution, problem=PROBLEM, **more):
    return {"task_id": task_id, "reference_code": problem, "kernel_code": solution, "backend": "triton", **more}


def test_a_submission_is_polled_until_it_is_in_the_lake(service, folder):
    first = service.call("/submissions", submission(SOLUTION)).json()
    assert (first["state"], first["result"]) == ("pending", None)
    done = service.call(f"/submissions/{first['key']}?wait=300").json()
    assert [done["result"][name] for name in ("compiled", "passed", "custom_kernel")] == [True] * 3
    assert service.call("/submissions", submission(SOLUTION)).json() == done
    assert [row["passed"] for row in rows(folder, "evaluations") if row["key"] == first["key"]] == [True]
    assert service.call("/submissions/0123").status_code == 404


def test_the_manuals_client(service, folder, capsys, monkeypatch):
    client = re.search(r"(?s)```python\n(.*?)```", (ROOT / "docs/serve.md").read_text())[1]
    client, replaced = re.subn(r"http://[\d.:]+", service.url, client)
    assert replaced == 1
    monkeypatch.setenv("no_proxy", "*")
    exec(client.replace("~/.local/state/orchestrator", str(folder)), {})
    assert capsys.readouterr().out == "done True True\n"


def test_a_batch_is_taken_whole_or_refused_and_is_answered_in_order(service):
    batch = list(map(submission, [f"import time; time.sleep(0.5)\n{COPY}", WRONG, "", WRONG]))
    more = [submission(f"# {number}") for number in range(5)]
    assert service.call("/submissions/batch", batch).status_code == 200
    full = service.call("/submissions/batch", more[:4])
    assert (full.status_code, full.headers["Retry-After"]) == (429, "1")
    assert service.call("/submissions/batch", more).status_code == 413
    results = [reply["result"] for reply in service.call("/submissions/batch?wait=300", batch).json()]
    assert [result["status"] for result in results] == ["passed", "incorrect", "error", "incorrect"]
    assert service.call("/health").json().items() >= {"status": "healthy", "pending": 0, "sandbox": CONFINED}.items()


def test_every_route_needs_the_token(service):
    paths = service.call("/openapi.json").json()["paths"]
    assert {"/submissions", "/evaluate", "/health"} < set(paths)
    for path in (*paths, "/docs", "/openapi.json"):
        for headers in ({}, {"Authorization": "Bearer "}, {"Authorization": "Basic é"}):
            assert service.call(path, headers=headers).status_code == 401
        assert service.call(path, {}, headers={}, auth=("user", service.token[:-1])).status_code == 401
    assert service.call("/docs", headers={}, auth=("anyone", service.token)).status_code == 200


def test_bad_requests_get_clear_errors(service, folder):
    assert (folder / "token").stat().st_mode & 0o777 == 0o600
    assert service.call("/submissions", submission("#" * 2**20)).status_code == 413
    assert service.call("/submissions", data=iter([b" " * 2**19] * 3)).status_code == 413  # It states no length.
    for path, body, words in [
        ("/submissions", {"problem": PROBLEM}, "solution: Field required"),
        ("/submissions", submission({"../a.py": ""}), "plain relative paths"),
        ("/submissions", {"problem": "aten.no_such.default", "solution": ""}, "has no case"),
        ("/evaluate/batch", {"batch_id": "\ud800", "tasks": []}, "batch_id"),
        ("/evaluate", task("a", COPY, reference_backend="torch_compile"), "reference_backend"),
    ]:
        reply = service.call(path, body)
        assert (reply.status_code, words in reply.json()["detail"]) == (422, True), reply.text


def test_kernelgyms_requests_get_its_replies(service):
    named = [source.replace("class Model", "class Twice") for source in (COPY, PROBLEM)]
    tasks = [task("a", SOLUTION), task("b", WRONG), task("c", ""), task("d", *named, entry_point="Twice")]
    batch = service.call("/evaluate/batch", {"batch_id": "all", "tasks": tasks}).json()
    fields = "task_id", "status", "compiled", "correctness", "decoy_kernel", "error_code"
    assert [tuple(map(reply.get, fields)) for reply in batch["results"]] == [
        ("a", "completed", True, True, False, None),
        ("b", "completed", True, False, False, "CORRECTNESS_ERROR"),
        ("c", "failed", False, False, False, "COMPILATION_ERROR"),
        ("d", "completed", True, True, True, None),
    ]
    assert (batch["completed_tasks"], batch["failed_tasks"]) == (3, 1)
    again = service.call("/evaluate", task("a", WRONG)).json()  # An id that is used again has no stale result.
    assert again == batch["results"][1] | {"task_id": "a"}
    assert service.call("/status/a").json() == service.call("/results/a").json() == again
    assert service.call("/status/never").status_code == 404


@needs_sandbox
@pytest.mark.parametrize("role", ["problem", "solution", "build"])
def test_submitted_code_reaches_nothing_of_the_users(service, folder, role):
    with socket.create_server(("127.0.0.1", 0)) as server:
        steps = [
            f"open({str(folder / 'token')!r})",
            f"os.listdir({str(folder / 'results')!r})",
            f"socket.create_connection({server.getsockname()!r})",
            f"os.kill({service.process.pid}, 0)",
            "os.environ['DATABASE']",
            "open('/proc/self/environ').read().index('DATABASE')",
            "open('../figure.json', 'w')",
            "open(os.environ['TRITON_CACHE_DIR'] + '/../mine', 'w')",
        ]
        code = f"""
import contextlib, os, socket  # {"cpp_extension" if role == "build" else ""}
worked = []
for at, step in enumerate({steps!r}):
    with contextlib.suppress(OSError, KeyError, ValueError):
        exec(step)
        worked.append(at)
raise RuntimeError(f"worked: {{worked}} in {{os.getcwd().split('/')[-2]}}")
"""
        result = service.judge(COPY, PROBLEM + code) if role == "problem" else service.judge(COPY + code)
    assert "worked: [7] in " in result["feedback"]
    assert "-builders" in result["feedback"] or role != "build"


@needs_sandbox
def test_a_submission_over_a_limit_is_ended_and_leaves_nothing(service):
    code = """
import os, subprocess, time
print(os.getcwd())
for _ in range(1100):
    os.mkdir("a"), os.chdir("a")
[subprocess.Popen(["sleep", "60"]) for _ in range(30)], time.sleep(60)
"""
    result = service.judge(code)
    assert (result["status"], "sandbox.processes=20" in result["feedback"]) == ("crashed", True)
    assert service.judge(f"{COPY}# after it")["passed"]
    assert not Path(result["feedback"].split()[-1]).exists()


def test_finished_results_survive_a_kill(service):
    reply, token = service.call("/evaluate", task("done", COPY)).json(), service.token
    lost = service.call("/submissions", submission("import time; time.sleep(60)")).json()["key"]
    service.process.kill()
    service.start()
    assert service.token == token
    assert service.call("/results/done").json() == reply
    assert reply["speedup"] == 0 < reply["reference_runtime"]
    assert service.call(f"/submissions/{lost}").status_code == 404


def test_it_refuses_to_start_unsafely(in_process, tmp_path, monkeypatch):
    def refusal(*argv):
        code, _, message = in_process("serve", "--port=0", *argv)
        assert code == 2
        return " ".join(message.split())

    (tmp_path / "short").write_text("secret")
    assert "at least 16" in refusal("--token-file=short")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Cannot listen" in refusal(f"--port={taken.getsockname()[1]}")
    assert "The token is inside" in refusal(f"--token-file={sys.prefix}/token")
    monkeypatch.setattr(sandbox, "why_unsupported", lambda: None)
    assert "The lake is inside" in refusal("sandbox.read=.")
    monkeypatch.setattr(sandbox, "why_unsupported", lambda: "it needs Linux")
    assert "set sandbox.enabled=false" in refusal()
    assert "A sweep has no sandbox" in in_process("sandbox.enabled=true")[2]
