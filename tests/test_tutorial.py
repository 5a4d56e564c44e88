"""The tutorial's commands as written, with fewer subjects and steps."""

import json
import shlex

import pytest

from neurocl import demo
from neurocl.cli import main
from tests.launching import ROOT
from tests.test_docs import shell_lines


@pytest.mark.slow
def test_the_tutorial_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(demo, "SUBJECTS", 64)
    lines = [shlex.split(line, comments=True) for line in shell_lines(ROOT / "docs/tutorial.md")]
    for _, *words in (line for line in lines if line[0] != "source"):
        if words[0] in ("train", "study"):
            words = [word for word in words if not word.startswith("train.epochs=")] + ["train.steps=2"]
        with pytest.raises(SystemExit) as end:
            main(words)
        assert end.value.code == 0, words
    assert len(json.loads((tmp_path / "study/results.json").read_text())["comparisons"]) == 2
    assert {page.parent.name for page in tmp_path.glob("*/report.html")} == {"store", "study", "report", "saliency"}
