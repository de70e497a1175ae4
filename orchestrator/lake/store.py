"""A lake's files, on a local disk or in S3. A file appears whole or not at all."""

import contextlib
import logging
import os
import secrets
import time
from collections.abc import Collection
from pathlib import Path

import pyarrow as pa
from pyarrow import fs

from orchestrator.errors import UserError
from orchestrator.lake.redaction import MARK, redact
from orchestrator.platform.paths import user_path

log = logging.getLogger(__name__)

LISTING_S = 2.0  # The longest that another tool may take to list one folder of a disk. It usually takes milliseconds.
_STAGING = ".staging"
_ABANDONED_S = 3600.0  # No write takes this long, so an older temporary file belongs to a process that was killed.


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
                self.filesystem, root = fs.LocalFileSystem(), str(user_path(uri).absolute())
        except (pa.ArrowException, OSError, ValueError, RuntimeError) as error:
            raise UserError(f"Cannot open lake.uri={self.shown}: {self.explain(error, uri)}") from None
        self.root: str = root.rstrip("/")
        self._warnings: set[str] = set()

    def explain(self, error: Exception, uri: str = "") -> str:
        """An error's own words, without credentials."""
        text = getattr(error, "strerror", None) or str(error)
        return redact(text.replace(uri, self.shown) if uri else text)

    def warn(self, message: str) -> None:
        """Says it once, however many times one command reads the lake."""
        if message not in self._warnings:
            self._warnings.add(message)
            log.warning("%s", message)

    def files(self, folder: str) -> list[str]:
        """Every file under a folder, as sorted paths relative to the lake."""
        return list(self.listing(folder))

    def listing(self, folder: str, recursive: bool = True) -> dict[str, int | None]:
        """Like `files`, with each file's size where knowing it saves a request."""
        if self.local:
            return dict.fromkeys(sorted(self._local_files(folder, recursive)))
        return {path: info.size for path, info in sorted(self._file_infos(folder, recursive).items())}

    def modification_times(self, folder: str) -> dict[str, float]:
        """When each file in a folder was last written, by the store's clock."""
        return {path: info.mtime_ns / 1e9 for path, info in self._file_infos(folder, recursive=False).items()}

    def require_bucket(self) -> None:
        """S3 lists a bucket that does not exist as if it were empty."""
        bucket = self.root.partition("/")[0]
        with contextlib.suppress(OSError):  # Some credentials may see only their own prefix.
            if not self.local and self.filesystem.get_file_info(bucket).type == fs.FileType.NotFound:
                raise UserError(f"The bucket {bucket} does not exist. Check lake.uri={self.shown}.")

    def size(self, path: str) -> int | None:
        return self.filesystem.get_file_info(f"{self.root}/{path}").size

    def exists(self, path: str) -> bool:
        return self.filesystem.get_file_info(f"{self.root}/{path}").is_file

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

    def write_zeros(self, path: str, size: int) -> None:
        """Write a file of zeros into a folder that exists. On a disk it is sparse, so it fits when the disk is full."""
        if not self.local:
            self.write(path, bytes(size))
            return
        with Path(self.root, path).open("ab") as file:
            file.truncate(size)

    def wait_until_listed(self, paths: Collection[str]) -> None:
        """Wait until new files are durable, and until the listings that began without them have ended.

        A folder is listed in no fixed order, and Arrow and DuckDB silently drop a name that is deleted while they
        list. An object store lists in order and drops nothing, so there is nothing to wait for.
        """
        if self.local and paths:
            for parent in {Path(self.root, path).parent for path in paths}:
                _sync_folder(parent)
            time.sleep(LISTING_S)

    def delete(self, path: str) -> None:
        """A file that is already gone is no error."""
        with contextlib.suppress(FileNotFoundError):
            self.filesystem.delete_file(f"{self.root}/{path}")

    def tidy(self) -> None:
        """Remove the temporary files of killed writers, and the folders of days that have no parts left."""
        if not self.local:
            return
        for file in Path(self.root, _STAGING).glob(".*.tmp"):
            with contextlib.suppress(OSError):
                if time.time() - file.stat().st_mtime > _ABANDONED_S:
                    file.unlink()
        for day in Path(self.root).glob("*/date=*"):
            with contextlib.suppress(OSError):  # It is not empty.
                day.rmdir()

    def _file_infos(self, folder: str, recursive: bool) -> dict[str, fs.FileInfo]:
        selector = fs.FileSelector(f"{self.root}/{folder}", recursive=recursive, allow_not_found=True)
        found = self.filesystem.get_file_info(selector)
        return {info.path[len(self.root) + 1 :]: info for info in found if info.is_file}

    def _local_files(self, folder: str, recursive: bool) -> list[str]:
        # Reading a folder is not atomic. While a run is compacted, one pass could miss both old parts and new.
        entries = _entries(f"{self.root}/{folder}")
        while entries != (again := _entries(f"{self.root}/{folder}")):
            entries = again
        found = [f"{folder}/{name}" for name, is_folder in entries.items() if not is_folder]
        inner = (f"{folder}/{name}" for name, is_folder in entries.items() if is_folder and recursive)
        return found + [path for one in inner for path in self._local_files(one, recursive)]

    def _rename_into_place(self, target: Path, data: bytes | pa.Buffer) -> None:
        temporary = Path(self.root, _STAGING, f".{secrets.token_hex(8)}.tmp")
        temporary.parent.mkdir(parents=True, exist_ok=True)
        try:
            with temporary.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())  # or a power cut could leave an empty file under the final name
            target.parent.mkdir(parents=True, exist_ok=True)
            temporary.replace(target)
            _sync_folder(target.parent)
        finally:
            temporary.unlink(missing_ok=True)


def _entries(path: str) -> dict[str, bool]:
    """The names in a folder, and whether each is a folder itself."""
    try:
        with os.scandir(path) as entries:
            return {entry.name: entry.is_dir() for entry in entries}
    except (FileNotFoundError, NotADirectoryError):
        return {}


def _sync_folder(path: Path) -> None:
    """Makes a new name outlast a power cut, before anything that it replaces is deleted."""
    with contextlib.suppress(OSError):  # Some file systems cannot.
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
