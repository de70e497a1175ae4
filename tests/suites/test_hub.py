"""The published dataset, against a stand-in for the Hub on loopback."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pandas as pd

from harness.helpers import run
from orchestrator.suites import hub

COLUMNS = ["uuid", "op_name", "args", "count", "in_models", "in_models_count", "is_synthetic", "runnable"]
DATASET = pd.DataFrame(
    [
        ("a", "aten.relu.default", "((T([2, 3], 'f16', [1, 2]),), {})", 7, ["m1", "m2"], 2, False, False),
        ("b", "aten.relu.default", "((T([99, 99], f16),), {})", 0, [], 0, True, True),
    ],
    columns=COLUMNS,
).to_parquet()


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        found = self.path == f"/datasets/{hub.REPOSITORY}/resolve/{hub.REVISION}/{hub.FILE}"
        self.send_response(200 if found else 404)
        for name, value in {"ETag": '"e1"', "X-Repo-Commit": hub.REVISION, "Content-Length": len(DATASET)}.items():
            self.send_header(name, value)
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(DATASET)

    def log_message(self, *args):
        pass


def test_the_dataset_is_fetched_once_and_then_works_offline(tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    env = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path), "NO_PROXY": "127.0.0.1"}
    env |= {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_DISABLE_TELEMETRY": "1"}
    plan = "plan", "suite=backendbench", "--json"
    try:
        offline = run(tmp_path, *plan, env=env | {"HF_HUB_OFFLINE": "1"})
        online = run(tmp_path, *plan, env=env | {"HF_HUB_OFFLINE": "0"})
    finally:
        server.shutdown()
        server.server_close()
    assert (offline.returncode, f"suite=file suite.path={hub.FILE}" in offline.stderr) == (2, True)
    assert [(case["models"], case["calls"]) for case in json.loads(online.stdout)["cases"]] == [(["m1", "m2"], 7)]
    assert "left out 1 synthetic rows" in online.stderr
    assert len(json.loads(run(tmp_path, *plan, "suite.synthetic=true", env=env).stdout)["cases"]) == 2
