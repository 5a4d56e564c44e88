"""Shell scripts in place of Slurm's commands."""

import os


def fake_commands(folder, monkeypatch):
    """Every command fails, until the returned function gives it a body. Calls are logged in `folder / "calls"`."""

    def define(name, body):
        (folder / name).write_text(f'#!/bin/sh\necho {name} "$@" >> "{folder}/calls"\n{body}\n')
        (folder / name).chmod(0o755)

    for name in ("sbatch", "scontrol", "sinfo", "squeue"):
        define(name, "exit 1")
    for name in [name for name in os.environ if name.startswith("SLURM_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
    return define
