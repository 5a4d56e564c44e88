"""The constraints files against pyproject.toml, and the set-up script's use of them."""

import subprocess
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from tests.launching import ROOT, environment

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
LISTED = [line for lines in (PROJECT["dependencies"], *PROJECT["optional-dependencies"].values()) for line in lines]
RANGES = {each.name.lower(): each.specifier for each in map(Requirement, LISTED) if each.name != "neurocl"}


def pins(file):
    return dict(line.split("==") for line in file.read_text().splitlines() if "==" in line)


def test_every_dependency_has_a_tested_version_within_its_range():
    tested = pins(ROOT / "constraints/tested.txt")
    assert [name for name, admitted in RANGES.items() if name not in tested or tested[name] not in admitted] == []


def test_the_oldest_versions_are_the_lower_bounds():
    for name, version in pins(ROOT / "constraints/oldest.txt").items():
        assert [Version(bound.version) for bound in RANGES[name] if bound.operator == ">="] == [Version(version)], name


@pytest.fixture
def set_up(tmp_path):
    """Runs `set_up` on an interpreter that only records pip's arguments, and claims to have torch 2.9."""
    (python := tmp_path / "bin/python").parent.mkdir()
    python.write_text(f'#!/bin/sh\n[ "$1" = -c ] && echo torch==2.9.0+cu126 || echo "$@" >> {tmp_path}/calls\n')
    python.chmod(0o755)

    def run(arguments="dev", torch=""):
        (tmp_path / "calls").write_text("")
        variables = environment(NEUROCL_VENV=str(tmp_path), NEUROCL_TORCH=torch)
        subprocess.run(
            ["bash", "-euc", f"source scripts/setup.sh; set_up {arguments}"], cwd=ROOT, env=variables, check=True
        )
        return (tmp_path / "calls").read_text().splitlines(), pins(tmp_path / "constraints.txt")

    return run


def test_the_tested_versions_are_installed_once(set_up):
    calls, pinned = set_up()
    assert len(calls) == 1 and "--constraint" in calls[0] and pinned == pins(ROOT / "constraints/tested.txt")
    assert set_up()[0] == []
    assert set_up("dev constraints/oldest.txt")[1] == pinned | pins(ROOT / "constraints/oldest.txt")


def test_a_chosen_torch_is_installed_first_and_stays(set_up):
    calls, pinned = set_up(torch="torch==2.9.0 torchvision")
    assert calls[0].endswith("torch==2.9.0 torchvision") and pinned["torch"] == "2.9.0+cu126"
    calls, pinned = set_up("deepspeed")
    assert len(calls) == 1 and pinned["torch"] == "2.9.0+cu126"
