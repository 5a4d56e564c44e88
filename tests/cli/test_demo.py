import json

import pytest

from neurocl.cli import main
from neurocl.config import recipe
from neurocl.data import synthetic
from tests.runs import history


@pytest.mark.slow
def test_the_demo_ends_with_a_report_and_can_be_run_again(tmp_path, monkeypatch, capsys):
    """The shipped recipe and cohort, both cut down."""
    write_cohort, read_arguments = synthetic.write_cohort, recipe.read_arguments
    monkeypatch.setattr(
        synthetic, "write_cohort", lambda folder, subjects: write_cohort(folder, subjects=34, spacing=8)
    )
    monkeypatch.setattr(recipe, "read_arguments", lambda words: read_arguments([*words, "train.steps=2"]))
    monkeypatch.chdir(tmp_path)
    outputs = []
    for _ in range(2):
        with pytest.raises(SystemExit, match="0"):
            main(["demo"])
        results = json.loads((tmp_path / "demo/report/results.json").read_text())
        outputs.append((results, history(tmp_path / "demo/run")))
    assert outputs[0] == outputs[1]
    top1, printed = results["retrieval"]["all"]["metrics"]["top1"]["features"], capsys.readouterr().out
    assert f"{top1['untrained']['value']:.0%} before training, {top1['encoder']['value']:.0%} after" in printed
    assert "nothing to do" in printed and printed.endswith("demo/report/report.html\n")
    assert (results["sample"]["subjects"], results["sample"]["seen_included"]) == (10, 0)
