"""Exclusive locks between processes, also on shared file systems that do not support `flock`."""

import errno
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout
lazy from filelock import SoftFileLease

logger = logging.getLogger(__name__)

LEASE_SECONDS = 120.0
"""A lease expires when its holder has not renewed it for this long. It exceeds NFS's 60-second attribute cache."""

_FLOCK_UNSUPPORTED_ERRNOS = {errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP}


@contextmanager
def hold_lock(path: Path) -> Iterator[None]:
    """Hold an exclusive lock, and block until it is available. The lock is not reentrant.

    The kernel releases a `flock` when its process dies. Where `flock` is unsupported, the lock is a lease that a thread
    renews, so the lock of a dead host is reclaimed after `LEASE_SECONDS`.

    Args:
        path: The lock file. It is created, with its parent directories, and is not deleted.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = _try_acquire(path)
    if not lock.is_locked:
        logger.info("Waiting for another process to release %s.", path)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def is_locked(path: Path) -> bool:
    """Return whether a live process holds the lock file `path`."""
    if not path.exists():
        return False
    try:
        lock = _try_acquire(path)
        if lock.is_locked:
            lock.release()
            return False
        return isinstance(lock, FileLock) or time.time() - Path(lock.lock_file).stat().st_mtime < LEASE_SECONDS
    except PermissionError, FileNotFoundError:  # another user's directory, or a lease that was just released
        return False


def _try_acquire(path: Path) -> BaseFileLock:
    """Return the lock that the file system supports, acquired unless another process holds it."""
    lock: BaseFileLock = FileLock(path, fallback_to_soft=False)
    try:
        try:
            lock.acquire(timeout=0)
        except OSError as error:
            if error.errno not in _FLOCK_UNSUPPORTED_ERRNOS:
                raise
            path.touch()
            lock = SoftFileLease(f"{path}.lease", lease_duration=LEASE_SECONDS)
            lock.acquire(timeout=0)
    except Timeout:
        pass
    return lock
