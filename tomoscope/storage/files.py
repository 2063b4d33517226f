"""Atomic, durable file writes: a kill, a power cut or a full disk leaves either the old state or the new one."""

import os
import secrets
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from tomoscope.core.errors import InputError

_WINDOWS_IN_USE_ERRORS = (5, 32)  # ERROR_ACCESS_DENIED and ERROR_SHARING_VIOLATION
_IN_USE_DELAYS_S = (0.01, 0.02, 0.05, 0.1, 0.2, 0.4, 0.8, 1.6)


def retry_while_in_use[ResultT](operation: Callable[[], ResultT]) -> ResultT:
    """Call `operation`, a rename or a deletion, and retry it for 3 s on a Windows sharing violation.

    This occurs while another program, such as a virus scanner or a viewer, has the file open.
    """
    for delay_s in _IN_USE_DELAYS_S:
        try:
            return operation()
        except PermissionError as error:
            if getattr(error, "winerror", None) not in _WINDOWS_IN_USE_ERRORS:
                raise
        time.sleep(delay_s)
    return operation()


def sync_file(descriptor: int) -> None:
    """Make a file's contents and size durable, with fdatasync where it exists."""
    getattr(os, "fdatasync", os.fsync)(descriptor)


def write_synced(path: Path, data: bytes) -> None:
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        sync_file(file.fileno())


def evict_page_cache(path: Path) -> None:
    """Drop a synced file from Linux's page cache."""
    if sys.platform == "linux":
        with path.open("rb", buffering=0) as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def sync_directory(path: Path) -> None:
    """Make a directory's entries durable. Windows has no such call, and NTFS journals them itself."""
    if sys.platform != "win32":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def reserve_temporary_path(path: Path) -> Iterator[Path]:
    """Yield an unused hidden path with `path`'s parent and suffixes, and delete that path on exit."""
    temporary_path = path.with_name(f".{secrets.token_hex(4)}.{path.name}")
    try:
        yield temporary_path
    finally:
        if temporary_path.is_dir():
            shutil.rmtree(temporary_path, ignore_errors=True)
        elif temporary_path.is_file():
            with suppress(PermissionError):  # it would mask the error that left the file
                temporary_path.unlink()


def replace_synced(path: Path, data: bytes) -> None:
    with reserve_temporary_path(path) as temporary_path:
        write_synced(temporary_path, data)
        retry_while_in_use(lambda: temporary_path.replace(path))
    sync_directory(path.parent)


def check_path_unused(path: Path) -> None:
    if os.path.lexists(path):
        raise InputError(f"{path} already exists, and tomoscope never overwrites: choose another name.")


@contextmanager
def create_atomically(path: Path, overwrite: bool = False) -> Iterator[Path]:
    """Yield a temporary path for a file or directory, and rename it to `path` if the block succeeds.

    `overwrite` allows replacing a file, but never a directory.
    """
    is_replacement = overwrite and path.is_file()
    if not is_replacement:
        check_path_unused(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with reserve_temporary_path(path) as temporary_path:
            yield temporary_path
            if not is_replacement:
                check_path_unused(path)
            retry_while_in_use(lambda: temporary_path.replace(path))
        sync_directory(path.parent)
    except OSError as error:
        raise InputError(f"{path} cannot be written: {format_error(error)}.") from None


def find_unused_path(directory: Path, stem: str, suffix: str) -> Path:
    """Return the first unused path in `directory` among stem, stem-2, stem-3..., each followed by `suffix`."""
    names = (f"{stem}{suffix}" if number == 1 else f"{stem}-{number}{suffix}" for number in count(1))
    return next(directory / name for name in names if not os.path.lexists(directory / name))


def format_error(error: Exception) -> str:
    """Format an exception as a clause for an error message."""
    text = os.strerror(error.errno).lower() if isinstance(error, OSError) and error.errno else str(error)
    return " ".join(text.split()).rstrip(".")
