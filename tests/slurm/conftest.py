import pytest

from tests.slurm.commands import fake_commands


@pytest.fixture
def command(tmp_path, monkeypatch):
    return fake_commands(tmp_path, monkeypatch)
