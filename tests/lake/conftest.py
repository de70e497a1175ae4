import logging
import threading

import pytest
from pyarrow import fs

from harness.kills import SECRET
from orchestrator.lake import lease, store


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(store, "LISTING_S", 0)
    monkeypatch.setattr(lease, "_REMOTE_WRITE_GAP_S", 0)


class Requests(list):
    before = None  # if set, it is called with each request before that is answered


@pytest.fixture(scope="session")
def server():
    """Yields a bucket's URI, with `{}` for a prefix, and the list of the requests made."""
    from moto.server import DomainDispatcherApplication, create_backend_app
    from werkzeug.serving import make_server

    app, requests = DomainDispatcherApplication(create_backend_app), Requests()

    def counting(environ, respond):
        requests.append(f"{environ['REQUEST_METHOD']} {environ['PATH_INFO']}")
        if requests.before:
            requests.before(requests[-1])
        return app(environ, respond)

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    http = make_server("127.0.0.1", 0, counting, threaded=True)
    threading.Thread(target=http.serve_forever, daemon=True).start()
    uri = f"s3://key:{SECRET}@bucket/{{}}?region=us-east-1&scheme=http&endpoint_override=127.0.0.1:{http.server_port}"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        fs.FileSystem.from_uri(f"{uri.format('')}&allow_bucket_creation=true")[0].create_dir("bucket")
        yield uri, requests
    http.shutdown()
