"""How many requests the reading verbs make of an S3 server, before and after `lake compact`.

python -m benchmarks.lake.s3_requests 's3://BUCKET/NEW_PREFIX?endpoint_override=HOST:PORT&scheme=http&region=us-east-1'

The requests are counted by a relay on loopback, so the server has to speak plain HTTP.
"""

import argparse
import contextlib
import re
import socket
import socketserver
import subprocess
import sys
import threading

from harness.kills import InParts
from harness.lakes import cases

_REQUEST_LINE = re.compile(rb"(?:GET|HEAD|PUT|POST|DELETE) /\S* HTTP/1\.1\r\n")


@contextlib.contextmanager
def counted(uri):
    """Yields a URI of the same lake that goes through the relay, and the list of the requests made through it."""
    endpoint = re.search(r"endpoint_override=(([^&:]+):(\d+))", uri)
    requests = []

    def copy(source, sink, seen):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                seen.extend(_REQUEST_LINE.findall(data))
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection((endpoint[2], int(endpoint[3]))) as server:
                threading.Thread(target=copy, args=(self.request, server, requests), daemon=True).start()
                copy(server, self.request, [])

    class Server(socketserver.ThreadingTCPServer):
        daemon_threads, request_queue_size = True, 64

    with Server(("127.0.0.1", 0), Relay) as relay:
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        yield uri.replace(endpoint[1], f"127.0.0.1:{relay.server_address[1]}"), requests
        relay.shutdown()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("uri", help="where the lake is made")
    parser.add_argument("--runs", type=int, default=100)
    parser.add_argument("--parts", type=int, default=10, help="of measurements, in each run")
    args = parser.parse_args()
    lake = InParts(args.uri, args.parts)
    if lake.reader().run_ids():
        parser.error("there is a lake there already")
    run_id = [lake.add(cases(380), tags={"branch": "main"}) for _ in range(args.runs)][args.runs // 2]
    verbs = {
        "runs": ["runs"],
        "query of one run": [
            "query",
            f"SELECT op, avg(speedup) FROM measurements WHERE run_id = '{run_id}' GROUP BY 1",
        ],
        "the same, with tags": ["query", f"SELECT op, tags, speedup FROM results WHERE run_id = '{run_id}'"],
    }
    with counted(args.uri) as (uri, requests):
        for name, verb in [*verbs.items(), ("lake compact", ["lake", "compact"]), *verbs.items()]:
            requests.clear()
            command = [sys.executable, "-m", "orchestrator", *verb, f"lake.uri={uri}"]
            subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
            print(f"{name}: {len(requests):,} requests", flush=True)


if __name__ == "__main__":
    main()
