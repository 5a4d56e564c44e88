import json
import subprocess
import sys

import pytest

from neurocl.errors import NeuroclError
from neurocl.storage.claim import claim
from neurocl.training.run import train
from neurocl.training.status import describe
from tests.launching import environment
from tests.runs import PauseAt, small_run


@pytest.fixture
def running(tmp_path):
    status = {"state": "running", "reason": None, "step": 100, "total_steps": 400, "seconds_per_step": 30, "time": 0}
    (tmp_path / "status.json").write_text(json.dumps(status))
    return tmp_path


def test_a_living_run(running):
    with claim(running):
        lines = describe(running)
    assert lines["state"].startswith("running (process ")
    assert lines["progress"] == "step 100 of 400 (25%)"
    assert lines["time left"].startswith("about 2:30:00")
    assert lines["checkpoint"] == "none yet"


def test_a_running_status_without_a_process_is_a_failure(running):
    assert describe(running)["state"].startswith("failed (its process is dead")


def test_a_folder_without_a_run(tmp_path):
    with pytest.raises(NeuroclError, match="There is no run at"):
        describe(tmp_path / "typo")


def test_the_command_reads_a_real_run_without_torch(small_store, tmp_path):
    train(keys := small_run(small_store, tmp_path), [PauseAt(2)])
    program = "import sys; sys.modules['torch'] = None; from neurocl.cli import main; main()"
    command = [sys.executable, "-c", program, "status", tmp_path]
    shown = subprocess.run(command, env=environment(), capture_output=True, text=True, check=True).stdout
    assert "paused (time)" in shown and "step 2 of 3" in shown and "step-00000002" in shown
    with claim(tmp_path):
        assert describe(tmp_path)["state"].startswith("starting")
    train(keys)
    assert describe(tmp_path)["state"] == "finished" and "time left" not in describe(tmp_path)
