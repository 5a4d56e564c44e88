import re
import sys

import pytest
import torch

from neurocl.cli import main
from neurocl.training import doctor
from neurocl.training.run import train
from neurocl.training.trial import try_recipe
from tests.runs import small_run
from tests.slurm.commands import fake_commands


@pytest.fixture(autouse=True)
def command(tmp_path_factory, monkeypatch):
    """Also makes DeepSpeed fail to load, as it does where CUDA's compiler is missing."""
    monkeypatch.setitem(sys.modules, "neurocl.engine.backend.zero", None)
    return fake_commands(tmp_path_factory.mktemp("bin"), monkeypatch)


def examine(capsys, *words):
    with pytest.raises(SystemExit) as end:
        main(["doctor", *words])
    return end.value.code, {line[9:21].strip(): line for line in capsys.readouterr().out.splitlines()}


def test_the_machine(command, capsys):
    command("sinfo", 'echo "gpu* (1-00:00:00)"')
    code, lines = examine(capsys)
    assert code == 0
    assert f"torch {torch.__version__.partition('+')[0]}" in lines["versions"]
    assert lines["slurm"].startswith("ok") and "partitions: gpu* (1-00:00:00)" in lines["slurm"]
    assert re.match("warning .* ZeRO will fail", lines["deepspeed"]) and "free at" in lines["disk"]


def test_a_broken_installation_is_a_problem(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "torchvision", None)
    code, lines = examine(capsys)
    assert code == 1 and re.match("problem .* torchvision does not load", lines["versions"])
    assert re.match("warning .* sinfo gives no answer", lines["slurm"])


def test_too_little_disk(tmp_path):
    assert doctor.disk(tmp_path / "not" / "yet", needed=1).level == "ok"
    assert doctor.disk(tmp_path, needed=2**70).level == "warning"


def test_a_trial_measures_the_checkpoint_and_leaves_the_run_alone(small_store, tmp_path):
    train(keys := small_run(small_store, tmp_path))
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    findings = {finding.topic: finding.text for finding in try_recipe(keys)}
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == before
    real = sum(path.stat().st_size for path in tmp_path.glob("checkpoints/step-00000003/*"))
    assert float(re.match(r"(\S+) kB, saved", findings["checkpoint"])[1]) == pytest.approx(real / 1000, rel=0.02)
    seconds, views = map(float, re.match(r"(\S+) s a step \((\S+) views/s", findings["speed"]).groups())
    assert seconds * views == pytest.approx(10, rel=0.05)


def test_the_command_takes_a_recipe(small_store, tmp_path, capsys):
    (tmp_path / "recipe.yaml").write_text("run: {seed: 1}")
    keys = small_run(small_store, tmp_path / "run")
    code, lines = examine(capsys, str(tmp_path / "recipe.yaml"), *(f"{key}={value}" for key, value in keys.items()))
    assert code == 0 and "3 steps take about" in lines["speed"] and "peak per rank" in lines["memory"]
    assert [path.name for path in tmp_path.iterdir()] == ["recipe.yaml"]
