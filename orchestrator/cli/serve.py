"""`serve`: judge submissions over HTTP, on a pool that stays up."""

import signal
from importlib.util import find_spec

from orchestrator.cli import composition
from orchestrator.cli.arguments import Parser, positive
from orchestrator.cli.evaluator import GROUPS
from orchestrator.errors import Exit, UserError
from orchestrator.platform.paths import state_folder, user_path


def main(argv: list[str]) -> Exit:
    parser = Parser("serve", "Judge generated kernels over HTTP, in a sandbox, on a pool that stays up.")
    parser.add_argument("--host", default="127.0.0.1", metavar="H", help="the address to listen on (%(default)s)")
    parser.add_argument("--port", type=int, default=10907, metavar="P", help="0 takes a free one (%(default)s)")
    token_file = str(state_folder() / "token")
    parser.add_argument("--token-file", default=token_file, metavar="FILE", help="made if missing (%(default)s)")
    parser.add_argument("--max-queue", type=positive, default=1024, metavar="N", help="submissions (%(default)s)")
    parser.add_argument("--max-request-mb", type=positive, default=16, metavar="MB", help="a request (%(default)s)")
    parser.add_overrides()
    args = parser.parse_intermixed_args(argv)
    if not (find_spec("fastapi") and find_spec("uvicorn")):
        raise UserError("serve needs FastAPI and uvicorn. In the project's folder, run pip install '.[serve]'.")
    from orchestrator.workflows.serving.server import serve

    config = composition.resolve_only(args.overrides, args.config_dir, GROUPS)

    def ready(url: str) -> None:
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # Ray's own handler would abort the process.
        print(f"Serving at {url} with the token in {args.token_file}. {url}/docs describes the API.", flush=True)

    serve(config, (args.host, args.port), user_path(args.token_file), args.max_queue, args.max_request_mb << 20, ready)
    return Exit.CLEAN
