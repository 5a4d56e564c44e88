import pytest

from neurocl.engine.hook import Progress, Request
from neurocl.hooks.pausing import StopFile, TimeBudget


def simulate(start_up=0, first_step=1, step=1, evaluation=0, save=0, every=10**9, earlier=(), state_bytes=0):
    """The loop's order of events on a made-up clock, with 120 s and a margin of 10 s. Returns steps and end time."""
    progress, now = Progress(10**9, 10, seconds=dict(earlier)), start_up
    budget = TimeBudget(120, 10, state_bytes, lambda: now)
    paused = budget.request(progress)
    while not paused:
        length = step if progress.step else first_step
        now, progress.step = now + length, progress.step + 1
        paused = budget.request(progress)
        progress.seconds["step"] = length
        budget.after_step(progress, {}, None)
        due = progress.step % every == 0
        for action, seconds in {"evaluation": evaluation, "save": save}.items():
            if due or (paused and action == "save"):
                now, progress.seconds[action] = now + seconds, seconds
                paused |= budget.request(progress)
    return progress.step, now


@pytest.mark.parametrize("step", [0.5, 3, 14])
@pytest.mark.parametrize(("evaluation", "save"), [(0, 0), (12, 1), (1, 15), (13, 13)])
@pytest.mark.parametrize("every", [1, 2, 3])
def test_the_job_ends_before_the_margin_and_wastes_little(step, evaluation, save, every):
    _, end = simulate(15, step, step, evaluation, save, every)
    assert 110 - (step + evaluation + save) <= end <= 110


def test_the_deadline_does_not_move_with_start_up():
    assert simulate(start_up=40) == (69, 109)
    assert simulate(start_up=115) == (0, 115)


def test_a_compiling_first_step_is_not_reserved_for_ever():
    assert simulate(first_step=40)[1] == 109


def test_a_save_that_was_never_timed_is_assumed_slow():
    assert simulate(state_bytes=10**9)[1] == 109 - 20


def test_the_last_job_tells_how_long_an_evaluation_takes():
    assert simulate(earlier={"evaluation": 30})[1] == 109 - 30


@pytest.mark.parametrize(
    ("outcome", "stays"),
    [(Request.STOP_FILE, False), (Request.FINISH, False), (OSError(), False), (Request.OUT_OF_TIME, True)],
)
def test_a_stop_file_stays_only_if_it_has_had_no_effect(tmp_path, outcome, stays):
    (tmp_path / "STOP").touch()
    StopFile(tmp_path).close(Progress(9, 9), outcome)
    assert (tmp_path / "STOP").exists() == stays
