import pandas as pd
import pytest

import neurocl
from neurocl.cli import main
from tests.runs import history, small_run


@pytest.fixture(scope="module")
def runs(small_store, tmp_path_factory):
    folder, keys = (
        tmp_path_factory.mktemp("runs"),
        {"task.name": "supervised", "task.target": "age", "eval.every_steps": 1},
    )
    return [
        neurocl.train(None, small_run(small_store, folder / f"lr{lr}", keys, {"optim.lr": lr})) for lr in (0.001, 0.1)
    ]


def errors(run):
    return [line["val_mae"] for line in history(run) if "val_mae" in line]


def test_compare_shows_the_keys_that_differ_and_the_last_and_best_scores(runs, tmp_path):
    scores = neurocl.compare(runs, tmp_path)
    assert pd.read_csv(tmp_path / "keys.tsv", sep="\t").to_numpy().tolist() == [["optim.lr", 0.001, 0.1]]
    for run in runs:
        assert scores.loc[run.name, ["step", "val_mae", "best val_mae"]].tolist() == [
            3,
            errors(run)[-1],
            min(errors(run)),
        ]
    assert "lr0.001" in (tmp_path / "figures/val_mae.svg").read_text()


def test_compare_refuses_what_is_no_run(runs, tmp_path):
    with pytest.raises(neurocl.NeuroclError, match="is not a run"):
        neurocl.compare([runs[0], tmp_path])


def test_status_shows_the_latest_and_best_metrics_of_several_runs(runs, capsys):
    capsys.readouterr()
    with pytest.raises(SystemExit):
        main(["status", *map(str, runs)])
    for run, shown in zip(runs, capsys.readouterr().out.split("\n\n"), strict=True):
        lines = {line[:12].strip(): line[12:] for line in shown.splitlines()}
        assert shown.startswith(str(run)) and lines["training"].startswith("step 3: loss")
        assert f"val_mae {errors(run)[-1]:.4g}" in lines["validation"]
        assert f"val_mae {min(errors(run)):.4g}" in lines["best"]
