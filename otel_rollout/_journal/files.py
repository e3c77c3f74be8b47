"""Small files and locks that several processes share."""

import fcntl
import json
import os
import sys
from pathlib import Path
from typing import Any

from otel_rollout._base.interruptions import ignoring, reraise_interruption
from otel_rollout._base.log import warn_once

_NETWORK_FILE_SYSTEMS = ("nfs", "cifs", "smb", "lustre", "gpfs", "ceph", "beegfs", "weka", "fuse.")
_held_locks: set["FileLock"] = set()


def scratch_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.{os.urandom(4).hex()}.tmp")


def names_in(folder: Path) -> list[str]:
    with ignoring(FileNotFoundError, NotADirectoryError):
        return sorted(name for name in os.listdir(folder) if not name.startswith("."))
    return []


def bytes_in(folder: Path) -> int:
    total = 0
    with ignoring(FileNotFoundError, NotADirectoryError), os.scandir(folder) as entries:
        for entry in entries:
            with ignoring(FileNotFoundError):
                total += bytes_in(Path(entry)) if entry.is_dir(follow_symlinks=False) else entry.stat().st_size
    return total


def is_still_at(path: Path, fd: int) -> bool:
    """False once the open file has been deleted, moved or replaced."""
    with ignoring(FileNotFoundError, NotADirectoryError):
        return os.path.samestat(os.stat(path), os.fstat(fd))
    return False


def read_json(path: Path) -> dict[str, Any]:
    """Empty if the file is missing or empty. A damaged one is named, and reads as empty too."""
    data = b""
    with ignoring(FileNotFoundError, NotADirectoryError):
        data = path.read_bytes()
    with ignoring(ValueError, TypeError):
        return {**json.loads(data or "{}")}
    warn_once(f"damaged {path}", f"{path} is damaged and is left out")
    return {}


def write_json(path: Path, content: dict[str, Any]) -> None:
    draft = scratch_path(path)
    try:
        draft.write_bytes(json.dumps(content).encode())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_json_if_first(path: Path, content: dict[str, Any]) -> bool:
    if os.access(path, os.F_OK):
        return False
    draft = scratch_path(path)
    try:
        draft.write_bytes(json.dumps(content).encode())
        with ignoring(FileExistsError):
            os.link(draft, path)
            return True
        return False
    finally:
        draft.unlink(missing_ok=True)


def make_folder(path: Path, mode: int = 0o777) -> bool:
    """True if this call made it. Path.mkdir(exist_ok=True) would swallow a signal handler's TimeoutError."""
    if not os.access(path.parent, os.F_OK):
        make_folder(path.parent)
    with ignoring(FileExistsError):
        os.mkdir(path, mode)
        return True
    return False


def network_file_system(path: Path) -> str | None:
    if sys.platform != "linux":
        return None
    real = path.resolve()
    mounts = [line.split()[1:3] for line in Path("/proc/mounts").read_text(errors="replace").splitlines()]
    _, kind = max(((point, kind) for point, kind in mounts if real.is_relative_to(point)), key=lambda m: len(m[0]))
    return kind if kind.startswith(_NETWORK_FILE_SYSTEMS) else None


class FileLock:
    """An flock, which the kernel releases however its holder dies."""

    def __init__(self, path: Path, inherited_fd: int | None = None) -> None:
        self.path = path
        self.fd = inherited_fd

    def acquire(self, wait: bool = False) -> bool:
        self.fd = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o666)
        _held_locks.add(self)
        try:
            fcntl.flock(self.fd, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except BaseException as error:
            self.release()
            reraise_interruption(error)
            if not isinstance(error, BlockingIOError):
                raise
        return self.fd is not None

    @property
    def was_deleted(self) -> bool:
        return self.fd is not None and not is_still_at(self.path, self.fd)

    def release(self) -> None:
        _held_locks.discard(self)
        fd, self.fd = self.fd, None
        if fd is not None:
            os.close(fd)

    def __enter__(self) -> None:
        self.acquire(wait=True)

    def __exit__(self, *_: object) -> None:
        self.release()


def is_locked(path: Path) -> bool:
    with ignoring(FileNotFoundError, NotADirectoryError), open(path, "rb") as file:
        with ignoring(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            return False
        return True
    return False


def _drop_locks_in_child() -> None:
    # A forked child that kept them would make its dead parent look alive.
    for lock in list(_held_locks):
        lock.release()


os.register_at_fork(after_in_child=_drop_locks_in_child)
