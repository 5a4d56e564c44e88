import numpy as np
import pandas as pd
import pytest
from scipy.stats import linregress
from sklearn import metrics

import neurocl
from tests.runs import small_run

pytestmark = pytest.mark.slow


def trained(small_store, folder, target):
    """After pretraining on the train and test subjects, so that the test subjects were seen without labels."""
    scans = neurocl.open_store(small_store).scans
    splits = {"train": list({*scans["subject"][scans["split"] != "val"]})}
    pd.Series(splits).to_json(folder / "splits.json")
    parent = neurocl.train(None, small_run(small_store, folder / "parent", {"data.splits": folder / "splits.json"}))
    keys = {"task.name": "supervised", "task.target": target, "model.init_from": parent}
    run = neurocl.train(None, small_run(small_store, folder / "run", keys))
    table = pd.read_csv(neurocl.predict(run, small_store, folder / "predicted") / "predictions.tsv", sep="\t")
    return run, table.join(scans[["site", "sex"]])


def values(figures):
    return {name: figure["value"] for name, figure in figures["metrics"].items()}


def test_a_value_is_scored_on_subjects_whose_labels_did_not_shape_the_model(small_store, tmp_path):
    run, table = trained(small_store, tmp_path, "age")
    assert table.groupby("split")["seen"].unique().map(list).to_dict() == {
        "train": ["with labels"],
        "val": ["in validation"],
        "test": ["without labels"],
    }
    head, test = neurocl.evaluate(run, small_store, tmp_path / "out")["head"], table[table["split"] == "test"]
    errors, found = test["prediction"] - test["truth"], values(head)
    assert (head["subjects"], head["scans"]) == (8, 16)
    assert [found["mae"], found["r2"], found["error_slope"]] == pytest.approx(
        [
            errors.abs().mean(),
            metrics.r2_score(test["truth"], test["prediction"]),
            linregress(test["truth"], errors).slope,
        ],
        rel=1e-4,
    )
    for column in ("site", "sex"):
        by_group = {name: values(own)["mae"] for name, own in head["groups"][column].items()}
        assert by_group == pytest.approx(errors.abs().groupby(test[column]).mean().to_dict(), rel=1e-4)
    assert {file.stem for file in (tmp_path / "out/figures").iterdir()} == {"predicted", "bias", "groups"}
    assert "chose the model's checkpoint are left out: 16" in " ".join(head["notes"])


def test_classes_are_scored_as_scikit_learn_does(small_store, tmp_path):
    run, table = trained(small_store, tmp_path, "sex")
    found, test = values(neurocl.evaluate(run, small_store, tmp_path / "out")["head"]), table[table["split"] == "test"]
    male = test["truth"] == "M"
    expected = metrics.roc_auc_score(male, test["p_M"]), metrics.brier_score_loss(male, test["p_M"])
    assert [found["auc"], found["brier"]] == pytest.approx(expected, rel=1e-4)
    assert found["accuracy"] == pytest.approx(np.mean(test["truth"] == test["prediction"]))
    assert {file.stem for file in (tmp_path / "out/figures").iterdir()} == {"roc", "confusion", "calibration"}
