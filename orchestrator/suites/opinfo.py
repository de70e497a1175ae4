"""`suite=opinfo`: the aten calls that PyTorch's own OpInfo samples make, with their values.

Making them takes torch and most of a minute, so a process of its own does it once, and the rows are cached.
"""

import hashlib
import logging
import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path

from orchestrator.errors import UserError
from orchestrator.platform.paths import user_path

log = logging.getLogger(__name__)


def fetch() -> str:
    maker = Path(__file__).with_name("opinfo_samples.py")
    sources = (maker, *map(maker.with_name, ("capture.py", "recorder.py")), maker.parents[1] / "operators/families.py")
    digest = hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()[:8]
    cache = user_path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "orchestrator"
    path = cache / f"opinfo-{metadata.version('torch')}-{digest}.csv"
    if path.is_file():
        return str(path)
    log.info("collecting the OpInfo samples into %s, once for each version of PyTorch", path)
    partial = path.with_suffix(f".{os.getpid()}.tmp")
    try:
        cache.mkdir(parents=True, exist_ok=True)
        command = [sys.executable, "-m", "orchestrator.suites.opinfo_samples", str(partial)]
        made = subprocess.run(command, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, capture_output=True, text=True)
        if made.returncode:
            raise UserError(f"PyTorch's OpInfo samples would not load: {made.stderr.strip().rpartition(chr(10))[2]}")
        partial.replace(path)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Set XDG_CACHE_HOME.") from None
    return str(path)
