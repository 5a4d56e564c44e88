import time

import pytest

from neurocl.engine.hook import Request
from neurocl.slurm import client
from neurocl.slurm.deadline import allocation_end
from neurocl.training.run import train
from tests.runs import small_run, status


@pytest.fixture(autouse=True)
def in_a_job(command, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")


@pytest.mark.parametrize(("answer", "seconds"), [("1-00:00:00", 86400), ("5:03", 303), ("2:00:01", 7201), ("0:00", 0)])
def test_time_left(command, answer, seconds):
    command("squeue", f"echo {answer}")
    before, end, after = time.time(), allocation_end(), time.time()
    assert before + seconds <= end <= after + seconds


def test_no_limit(command, caplog):
    command("squeue", "echo UNLIMITED")
    assert allocation_end() is None and not caplog.text


@pytest.mark.parametrize("body", ["echo INVALID", "echo NOT_SET", "true", "exit 1", r"printf '\377'", "exec sleep 900"])
def test_training_goes_on_without_an_answer(command, small_store, tmp_path, monkeypatch, caplog, body):
    command("squeue", body)
    monkeypatch.setattr(client, "QUERY_SECONDS", 0.3)
    assert train(small_run(small_store, tmp_path / "run", {"train.steps": 1})) is Request.FINISH
    assert "Slurm did not say when job 7 ends" in caplog.text


@pytest.mark.parametrize("earliest", ["budget", "variable", "squeue", None])
def test_the_earliest_end_counts(command, small_store, tmp_path, monkeypatch, earliest):
    command("squeue", f"echo {'0:30' if earliest == 'squeue' else '9-00:00:00'}")
    monkeypatch.setenv("SLURM_JOB_END_TIME", str(int(time.time()) + (30 if earliest == "variable" else 10**6)))
    keys = small_run(small_store, tmp_path / "run", {"budget.time": "30s" if earliest == "budget" else "9d"})
    assert train(keys) is (Request.OUT_OF_TIME if earliest else Request.FINISH)


def test_start_up_that_used_the_allocation_up_takes_no_step(command, small_store, tmp_path, caplog):
    """60 s were granted and 40 s are gone, so a margin of 30 s no longer fits."""
    command("squeue", "echo 0:20")
    train(small_run(small_store, tmp_path / "run", {"budget.time": "9d", "budget.margin": "30s"}))
    assert [status(tmp_path / "run")[key] for key in ("state", "reason", "step")] == ["paused", "time", 0]
    assert "No step was taken" in caplog.text and "budget.margin 30 s" in caplog.text
