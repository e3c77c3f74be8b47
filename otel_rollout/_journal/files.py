"""Small files and locks that several processes share."""

import contextlib
import fcntl
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_held_locks: set["FileLock"] = set()


def scratch_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.{os.urandom(4).hex()}.tmp")


def names_in(folder: Path) -> list[str]:
    try:
        return sorted(name for name in os.listdir(folder) if not name.startswith("."))
    except FileNotFoundError:
        return []


def read_json(path: Path) -> dict[str, Any]:
    """Empty if the file is missing, or if a power loss left it empty."""
    try:
        content: dict[str, Any] = json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return {}
    return content


@contextlib.contextmanager
def _drafted(path: Path, content: dict[str, Any]) -> Iterator[Path]:
    draft = scratch_path(path)
    try:
        draft.write_text(json.dumps(content))
        yield draft
    finally:
        draft.unlink(missing_ok=True)


def write_json(path: Path, content: dict[str, Any]) -> None:
    with _drafted(path, content) as draft:
        draft.replace(path)


def write_json_if_first(path: Path, content: dict[str, Any]) -> bool:
    if path.exists():
        return False
    with _drafted(path, content) as draft:
        try:
            os.link(draft, path)
        except FileExistsError:
            return False
    return True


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
            if not isinstance(error, BlockingIOError):
                raise
        return self.fd is not None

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
    try:
        with open(path, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False


def sqlite_file(uri: str) -> Path | None:
    return Path(uri.removeprefix("sqlite:///").partition("?")[0]) if uri.startswith("sqlite:///") else None


def sqlite_first_use(uri: str) -> contextlib.AbstractContextManager[None]:
    """MLflow migrates a new file without a lock, and processes that open it together crash."""
    if (file := sqlite_file(uri)) is None:
        return contextlib.nullcontext()
    file.parent.mkdir(parents=True, exist_ok=True)
    return FileLock(file.with_name(file.name + ".lock"))


def _drop_locks_in_child() -> None:
    # A forked child that kept them would make its dead parent look alive.
    for lock in list(_held_locks):
        lock.release()


os.register_at_fork(after_in_child=_drop_locks_in_child)
