import fcntl
import json
import os
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest

from neurocl.errors import NeuroclError
from neurocl.storage import claim as claims
from neurocl.storage.claim import claim, owner_of
from tests.launching import environment
from tests.waiting import PATIENCE, wait_until

HOLDER = """
import pathlib, sys
from neurocl.storage import claim
claim.HEARTBEAT_SECONDS = 0.05
with claim.claim(pathlib.Path(sys.argv[1])):
    print(flush=True)
    sys.stdin.read()
"""


@pytest.fixture
def holder(tmp_path):
    command = [sys.executable, "-c", HOLDER, tmp_path]
    with subprocess.Popen(command, env=environment(), stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        yield process
        process.kill()


def rewrite(folder, **changes):
    (path,) = folder.glob(".claim-*")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return path


def test_a_living_holder_blocks_and_a_killed_one_does_not(holder, tmp_path, monkeypatch):
    for name in ("flock", "lockf"):
        monkeypatch.delattr(fcntl, name)
    with pytest.raises(NeuroclError, match=f"in use by process {holder.pid}"), claim(tmp_path):
        pass
    holder.kill()
    wait_until(lambda: not owner_of(tmp_path))
    with claim(tmp_path):
        assert owner_of(tmp_path).startswith(f"process {os.getpid()} ")
    assert not list(tmp_path.iterdir())


def test_a_reused_process_number_does_not_block(holder, tmp_path):
    rewrite(tmp_path, began=-100)
    assert owner_of(tmp_path) is None


@pytest.mark.parametrize("elsewhere", [{"host": "other"}, {"table": -1}], ids=["host", "container"])
@pytest.mark.parametrize("skew", [0, 3600, -3600])
def test_a_holder_elsewhere_is_judged_by_its_heartbeat(holder, tmp_path, monkeypatch, elsewhere, skew):
    rewrite(tmp_path, pid=2**22 + 1, **elsewhere)
    clock = SimpleNamespace(time=lambda: time.time() + skew, monotonic=lambda: 0, sleep=lambda _: time.sleep(0.02))
    monkeypatch.setattr(claims, "time", clock)
    with pytest.raises(NeuroclError, match="in use"), claim(tmp_path):
        pass
    holder.kill()
    holder.wait()
    clock.monotonic = iter(range(0, 1000, 10)).__next__
    with claim(tmp_path):
        assert owner_of(tmp_path).startswith(f"process {os.getpid()} ")


def test_a_frozen_holder_that_was_replaced_ends_on_waking(holder, tmp_path, monkeypatch):
    holder.send_signal(signal.SIGSTOP)
    rewrite(tmp_path, host="other")
    monkeypatch.setattr(claims, "SILENCE_SECONDS", 0)
    monkeypatch.setattr(claims, "HEARTBEAT_SECONDS", 0.05)
    with claim(tmp_path):
        holder.send_signal(signal.SIGCONT)
        assert holder.wait(PATIENCE) == 1


def test_a_job_that_slips_in_under_a_lower_number_is_seen(holder, tmp_path, monkeypatch):
    """The first look found a claim that has gone since."""
    looks, look = [[tmp_path / ".claim-000004"]], claims._claims
    monkeypatch.setattr(claims, "_claims", lambda folder: looks.pop() if looks else look(folder))
    with pytest.raises(NeuroclError, match="just started"), claim(tmp_path):
        pass
    assert owner_of(tmp_path).startswith(f"process {holder.pid} ")
