from collections import Counter

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from neurocl.data.sampling.sampler import SamplerSettings, SubjectSampler, shuffled_rows
from neurocl.errors import NeuroclError


def cohort(scan_counts, sites=1, scans_per_visit=1):
    rows = [
        (f"s{subject}", f"v{scan // scans_per_visit}", f"site{subject % sites}", float(scan))
        for subject, count in enumerate(scan_counts)
        for scan in range(count)
    ]
    return pd.DataFrame(rows, columns=["subject", "session", "site", "time"]).rename(index=lambda row: row + 100)


def epoch(scans, batch_size, number=0, **options):
    """Each batch of an epoch as rows [subjects, views]."""
    sampler = SubjectSampler(scans, SamplerSettings(**options), batch_size, seed=3)
    steps = range(number * sampler.steps_per_epoch, (number + 1) * sampler.steps_per_epoch)
    rows = [[view.row for view in sampler.views(step, range(batch_size))] for step in steps]
    return np.array(rows).reshape(len(rows), -1, options.get("views_per_subject", 2))


def column(scans, name, rows):
    return scans[name].loc[rows.ravel()].to_numpy().reshape(rows.shape)


@given(st.lists(st.integers(1, 7), min_size=5, max_size=20), st.integers(2, 5), st.integers(2, 3), st.integers(0, 3))
def test_batches_hold_distinct_subjects_and_an_epoch_holds_all(counts, per_batch, views, number):
    scans = cohort(counts)
    rows = epoch(scans, per_batch * views, number, views_per_subject=views)
    subjects = column(scans, "subject", rows)
    assert (subjects == subjects[..., :1]).all()
    assert all(len(set(batch)) == per_batch for batch in subjects[..., 0])
    assert set(subjects.ravel()) == set(scans["subject"])
    for own, subject in zip(rows.reshape(-1, views), subjects[..., 0].ravel(), strict=True):
        assert len(set(own)) == min(views, counts[int(subject[1:])])


def test_ranks_slices_and_any_order_of_asking_give_the_same_views():
    scans = cohort([3] * 37)
    whole, sliced = (SubjectSampler(scans, SamplerSettings(), 10, seed=1) for _ in range(2))
    steps = range(2 * whole.steps_per_epoch)
    batches = [whole.views(step, range(10)) for step in steps]
    for step in reversed(steps):
        assert sliced.views(step, range(5)) + sliced.views(step, range(5, 10)) == batches[step]
    assert batches[: len(steps) // 2] != batches[len(steps) // 2 :]


def test_positives_come_from_different_visits_first():
    scans = cohort([4] * 8, scans_per_visit=2)
    visits = column(scans, "session", epoch(scans, 8))
    assert (visits[..., 0] != visits[..., 1]).all()


def test_revisits_come_at_their_rate_and_use_other_scans():
    scans = cohort([2] * 1000)
    rows = epoch(scans, 20, max_real_scans=1)
    assert (rows[..., 0] == rows[..., 1]).all()
    used = Counter(scans["subject"].loc[np.unique(rows)])
    assert np.mean([count == 2 for count in used.values()]) == pytest.approx(0.4, abs=0.04)
    assert len(epoch(scans, 20, max_real_scans=1, revisit_probability=0)) == 100


def test_scan_probability_thins_the_pool():
    rows = epoch(cohort([2] * 1000), 20, scan_probability=0.3)
    assert (rows[..., 0] != rows[..., 1]).mean() == pytest.approx(0.3, abs=0.04)


def test_time_between_positives_is_capped():
    scans = cohort([6] * 12)
    times = column(scans, "time", epoch(scans, 8, max_time_gap=1, time_column="time"))
    assert set(np.abs(times[..., 0] - times[..., 1]).ravel()) == {1}


def test_same_site_batches():
    scans = cohort([2] * 31, sites=3)
    rows = epoch(scans, 8, same_site=True)
    assert all(len(set(batch.ravel())) == 1 for batch in column(scans, "site", rows))
    assert set(column(scans, "subject", rows).ravel()) == set(scans["subject"])
    with pytest.raises(NeuroclError, match="batch_size=22"):
        epoch(scans, 24, same_site=True)


def test_scans_as_subjects_is_plain_simclr():
    scans = cohort([3] * 4)
    rows = epoch(scans, 8, scans_as_subjects=True)
    assert (rows[..., 0] == rows[..., 1]).all()
    assert sorted(rows[..., 0].ravel()) == list(scans.index)


@pytest.mark.parametrize(("batch_size", "nearest"), [(2, 4), (7, 6), (64, 20)])
def test_impossible_batches_name_the_nearest_that_works(batch_size, nearest):
    with pytest.raises(NeuroclError, match=f"nearest that works is {nearest}"):
        epoch(cohort([1] * 10), batch_size)


def test_shuffled_rows_cover_each_epoch():
    first, second = ([shuffled_rows(np.arange(10), 4, 0, step) for step in steps] for steps in ((0, 1, 2), (3, 4, 5)))
    assert set(np.ravel(first)) == set(np.ravel(second)) == set(range(10))
    assert not np.array_equal(first, second)
