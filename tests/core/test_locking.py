"""Locks exclude other holders, with and without `flock`."""

import errno
import os
import socket
import subprocess
import sys
import threading
import time

import pytest
from helpers import ENVIRONMENT, wait_until

from tta_bench.core import locking
from tta_bench.core.locking import hold_lock, is_locked

fcntl = pytest.importorskip("fcntl")
LEASE_SECONDS = 1.0
HOLDER_SCRIPT = """
import errno, fcntl, pathlib, socket, sys, time
from tta_bench.core import locking

def fail(*arguments):
    raise OSError(errno.ENOLCK, "No locks available")

fcntl.flock = fail
socket.gethostname = lambda: sys.argv[2]
locking.LEASE_SECONDS = float(sys.argv[3])
with locking.hold_lock(pathlib.Path(sys.argv[1])):
    print("locked", flush=True)
    time.sleep(600)
"""


def disable_flock(monkeypatch, error_number):
    def fail(*arguments):
        raise OSError(error_number, os.strerror(error_number))

    monkeypatch.setattr(fcntl, "flock", fail)
    monkeypatch.setattr(locking, "LEASE_SECONDS", LEASE_SECONDS)


@pytest.mark.parametrize("error_number", [None, errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP])
def test_hold_lock_serializes_holders(tmp_path, monkeypatch, error_number):
    if error_number:
        disable_flock(monkeypatch, error_number)
    path, events = tmp_path / "new/a.lock", []

    def append_under_lock():
        with hold_lock(path):
            events.append("second")

    assert not is_locked(path)
    thread = threading.Thread(target=append_under_lock)
    with hold_lock(path):
        thread.start()
        time.sleep(0.2)
        assert is_locked(path)
        events.append("first")
    thread.join()
    assert events == ["first", "second"]
    assert not is_locked(path)


@pytest.mark.parametrize("host_name", ["other-host", socket.gethostname()], ids=["other host", "same host"])
def test_lease_is_renewed_while_holder_lives_and_reclaimed_after_it_dies(tmp_path, monkeypatch, host_name):
    disable_flock(monkeypatch, errno.ENOLCK)
    path = tmp_path / "a.lock"
    command = [sys.executable, "-c", HOLDER_SCRIPT, path, host_name, str(LEASE_SECONDS)]
    with subprocess.Popen(command, env=ENVIRONMENT, stdout=subprocess.PIPE, text=True) as holder:
        try:
            assert holder.stdout.readline() == "locked\n"
            assert host_name in (tmp_path / "a.lock.lease").read_text()
            time.sleep(1.5 * LEASE_SECONDS)
            assert is_locked(path)
        finally:
            holder.kill()
    wait_until(lambda: not is_locked(path), 10)
    with hold_lock(path):
        assert is_locked(path)
