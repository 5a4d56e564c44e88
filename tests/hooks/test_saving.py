from types import SimpleNamespace

from neurocl.config.settings import CheckpointSettings
from neurocl.engine.hook import Progress
from neurocl.hooks import saving
from neurocl.storage.checkpoint import Checkpoint, list_checkpoints


def saved_and_kept(run, monkeypatch, best_step=None, **settings):
    """50 steps of a minute each, 4 to an epoch."""
    progress, saved = Progress(50, 4, best_step=best_step), []
    monkeypatch.setattr(saving, "time", SimpleNamespace(monotonic=lambda: 60 * progress.step))
    hook = saving.Saving(run, CheckpointSettings(**settings))
    while progress.step < 50:
        progress.step += 1
        if hook.request(progress):
            (path := run / "checkpoints" / f"step-{progress.step:08d}").mkdir(parents=True)
            hook.after_save(progress, Checkpoint(path))
            saved.append(progress.step)
    return saved, [checkpoint.step for checkpoint in list_checkpoints(run)]


def test_minutes_count_from_the_last_save(tmp_path, monkeypatch):
    saved, kept = saved_and_kept(tmp_path, monkeypatch, every_steps=25, every_minutes=15, milestone_epochs=None)
    assert (saved, kept) == ([15, 25, 40, 50], [40, 50])


def test_the_latest_the_best_and_the_milestones_are_kept(tmp_path, monkeypatch):
    (tmp_path / "checkpoints" / "step-00000004-unevaluated").mkdir(parents=True)
    _, kept = saved_and_kept(tmp_path, monkeypatch, best_step=9, every_steps=3, keep=3, milestone_epochs=5)
    assert kept == [4, 9, 20, 40, 42, 45, 48]
