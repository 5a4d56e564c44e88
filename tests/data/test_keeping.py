"""A store outlives its sources."""

import pytest

from neurocl import open_store, verify
from neurocl.errors import NeuroclError
from tests.data.scans import noise_cohort, prepare_small, write


@pytest.fixture
def scans(tmp_path):
    return noise_cohort(tmp_path / "scans", range(12))


def manifest(scans, numbers):
    return write(
        scans.parent / "list.csv", "path,subject\n" + "".join(f"scans/s{n:02d}.nii.gz,p{n}\n" for n in numbers)
    )


def purge(scans):
    for path in sorted(scans.iterdir())[2:]:
        path.unlink()


def test_listed_scans_whose_sources_are_away_are_kept(scans, tmp_path, caplog):
    before = prepare_small(manifest(scans, range(12)), tmp_path / "store").fingerprint
    purge(scans)
    for _ in range(2):
        assert prepare_small(manifest(scans, range(12)), tmp_path / "store").fingerprint == before
    assert "10 scans cannot be reached" in caplog.text


@pytest.mark.parametrize("change", [{}, {"spacing": 10}])
def test_losing_most_of_a_store_needs_the_users_word(scans, tmp_path, change):
    before = prepare_small(scans, tmp_path / "store").fingerprint
    purge(scans)
    with pytest.raises(NeuroclError, match="would lose 10 of its 12 scans"):
        prepare_small(scans, tmp_path / "store", **change)
    assert open_store(tmp_path / "store").fingerprint == before and not verify(tmp_path / "store")
    assert len(prepare_small(scans, tmp_path / "store", overwrite=True, **change)) == 2


def test_the_order_of_a_manifest_does_not_matter_to_an_update(scans, tmp_path):
    before = prepare_small(manifest(scans, range(12)), tmp_path / "store").fingerprint
    assert prepare_small(manifest(scans, reversed(range(12))), tmp_path / "store").fingerprint == before
