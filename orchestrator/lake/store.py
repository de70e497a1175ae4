"""A lake's files, on a local disk or in S3. A file appears whole or not at all."""

import os
import secrets
from pathlib import Path

import pyarrow as pa
from pyarrow import fs

from orchestrator.errors import UserError
from orchestrator.lake.redaction import MARK, redact


def folder(table: str, run_id: str) -> str:
    """Where a run's parts go: under its UTC start date, which its id holds."""
    return f"{table}/date={run_id[1:5]}-{run_id[5:7]}-{run_id[7:9]}"


class Store:
    def __init__(self, uri: str) -> None:
        self.local = "://" not in uri or uri.startswith("file://")
        # Without its credentials, a URI still opens for whoever has them in the usual AWS variables or files.
        self.shown = uri if self.local else redact(uri).replace(f"://{MARK}@", "://")
        self.hides_credentials = self.shown != uri
        try:
            if "://" in uri:
                self.filesystem, root = fs.FileSystem.from_uri(uri)
            else:
                self.filesystem, root = fs.LocalFileSystem(), str(Path(uri).expanduser().absolute())
        except (pa.ArrowException, OSError, ValueError, RuntimeError) as error:
            raise UserError(f"Cannot open lake.uri={self.shown}: {redact(str(error))}") from None
        self.root: str = root.rstrip("/")

    def files(self, folder: str) -> list[str]:
        """Every file under a folder, as sorted paths relative to the lake."""
        selector = fs.FileSelector(f"{self.root}/{folder}", recursive=True, allow_not_found=True)
        found = self.filesystem.get_file_info(selector)
        return sorted(info.path[len(self.root) + 1 :] for info in found if info.is_file)

    def read(self, path: str) -> pa.Buffer:
        with self.filesystem.open_input_file(f"{self.root}/{path}") as source:
            return source.read_buffer()

    def write(self, path: str, data: bytes | pa.Buffer) -> None:
        if self.local:
            self._rename_into_place(Path(self.root, path), data)
            return
        # An object is invisible until its stream closes, but an exception in between would publish a partial one:
        # so callers serialise first, and this writes once.
        with self.filesystem.open_output_stream(f"{self.root}/{path}", compression=None) as sink:
            sink.write(data)

    def delete(self, path: str) -> None:
        self.filesystem.delete_file(f"{self.root}/{path}")

    def _rename_into_place(self, target: Path, data: bytes | pa.Buffer) -> None:
        temporary = Path(self.root, ".staging", f".{secrets.token_hex(8)}.tmp")
        temporary.parent.mkdir(parents=True, exist_ok=True)
        try:
            with temporary.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())  # or a power cut could leave an empty file under the final name
            target.parent.mkdir(parents=True, exist_ok=True)
            temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)
