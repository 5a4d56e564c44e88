from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from neurocl.data.splits import assign_splits
from neurocl.errors import NeuroclError
from tests.data.scans import noise_cohort, prepare_small, save_noise, write


def names(count):
    return [f"s{number:02d}" for number in range(count)]


def assert_near_default_shares(splits, within):
    counts = Counter(splits)
    for split, share in (("train", 0.7), ("val", 0.15), ("test", 0.15)):
        assert abs(counts[split] - share * counts.total()) < within


@given(first=st.integers(1, 60), more=st.integers(0, 60), seed=st.integers(0, 99))
def test_a_growing_cohort_keeps_its_splits_and_its_shares(first, more, seed):
    before = assign_splits(names(first), seed=seed)
    after = assign_splits(names(first + more), seed=seed, fixed=before)
    assert before.items() <= after.items()
    assert_near_default_shares(before.values(), within=1)
    assert_near_default_shares(after.values(), within=1)


def test_the_seed_matters_and_the_order_does_not():
    assert assign_splits(names(40)) == assign_splits(names(40)[::-1]) != assign_splits(names(40), seed=1)


@given(seed=st.integers(0, 99))
def test_each_stratum_gets_its_shares(seed):
    strata = {name: "rare" if number < 14 else "common" for number, name in enumerate(names(100))}
    splits = assign_splits(strata, seed=seed, strata=strata)
    assert_near_default_shares([splits[name] for name in names(14)], within=1.5)


def test_fractions_must_add_up():
    with pytest.raises(NeuroclError, match="add up to 1"):
        assign_splits(names(5), (70, 15, 15))


def test_stratified_and_held_out_splits_of_a_store(tmp_path):
    folder = noise_cohort(tmp_path / "scans", range(24))
    rows = [f"{name},{'abc'[number % 3]},{int(number < 6)}\n" for number, name in enumerate(names(24))]
    labels = write(tmp_path / "labels.csv", "id,Site,ill\n" + "".join(rows))
    scans = prepare_small(
        folder, tmp_path / "a", labels=labels, stratify=["ill", "site"], fractions=(0.5, 0.5, 0)
    ).scans
    assert set(scans.groupby(["ill", "site"])["split"].agg(lambda splits: (splits == "val").mean())) == {0.5}
    scans = prepare_small(folder, tmp_path / "b", labels=labels, hold_out_site=["b"]).scans
    assert list(scans["split"] == "test") == list(scans["site"] == "b")
    with pytest.raises(NeuroclError, match="no such site"):
        prepare_small(folder, tmp_path / "b", labels=labels, hold_out_site=["d"])


def test_splits_stay_frozen_until_resplit(tmp_path, said):
    folder, out = noise_cohort(tmp_path / "scans", range(12)), tmp_path / "store"
    first = list(prepare_small(folder, out).scans["split"])
    assert list(prepare_small(folder, out, seed=1).scans["split"]) == first
    assert "--resplit" in said.text
    # A second cohort changes every subject's ID.
    other = noise_cohort(tmp_path / "other", range(20, 24))
    assert list(prepare_small([folder, other], out, seed=1).scans["split"][:12]) == first
    assert list(prepare_small([folder, other], out, seed=1, resplit=True).scans["split"][:12]) != first
    assert "change split" in said.text


def test_identical_voxels_under_two_ids_are_reported_and_kept_together(tmp_path, said):
    folder = noise_cohort(tmp_path / "scans", range(8))
    for number in range(8):
        save_noise(folder / f"t{number:02d}.nii", number)
    splits = list(prepare_small(folder, tmp_path / "store").scans["split"])
    assert splits[:8] == splits[8:] and len(set(splits)) == 3
    assert "Leakage" in said.text and "t00" in said.text
    with pytest.raises(NeuroclError, match="Leakage"):
        prepare_small(folder, tmp_path / "strict", strict=True)
