import numpy as np
import pytest

from neurocl.data.prepare.source import open_source
from neurocl.data.preprocessing import Preprocessing
from neurocl.errors import NeuroclError
from tests.data.scans import noise_cohort, prepare_small, save_noise, write


def test_raw_scans_get_the_stores_voxels(tmp_path, said):
    folder = noise_cohort(tmp_path / "scans", range(3))
    store = prepare_small(folder, tmp_path / "store")
    (folder / "s09.nii").touch()
    for source in (folder, folder / "s00.nii.gz", write(folder / "m.csv", "path\ns00.nii.gz\n"), store.path):
        with open_source(source, store.preprocessing) as opened:
            np.testing.assert_array_equal(opened.voxels(0), store.voxels(0))
        assert opened.path.exists() == (source == store.path)
    assert "s09.nii is left out: empty file" in said.text


def test_a_store_prepared_otherwise_is_refused_with_the_difference(tmp_path):
    store = prepare_small(noise_cohort(tmp_path / "scans", [0]), tmp_path / "store")
    wanted = Preprocessing(spacing=4, shape=(10, 10, 10))
    with pytest.raises(NeuroclError, match=r"spacing: 8\.0 against 4\.0\."), open_source(store.path, wanted):
        pass


def test_ambiguous_subjects_do_not_stop_it_and_missing_masks_do(tmp_path):
    for seed, name in enumerate(["001_a", "001_b", "002_a"]):
        save_noise(tmp_path / f"{name}.nii", seed)
    with open_source(tmp_path, Preprocessing(spacing=8, shape=None)) as store:
        assert list(store.scans["subject"]) == ["001_a", "001_b", "002_a"]
    with pytest.raises(NeuroclError, match="--masks"), open_source(tmp_path, Preprocessing(brain_mask=True)):
        pass


def test_channels_come_in_the_models_order(tmp_path):
    for channel in range(2):
        save_noise(tmp_path / f"new/case_000{channel}.nii", channel)
    settings = Preprocessing(spacing=8, shape=None, channels=("t1", "t2"))
    manifest = write(tmp_path / "m.csv", "path_t2,path_t1\nnew/case_0001.nii,new/case_0000.nii\n")
    with open_source(tmp_path / "new", settings) as numbered, open_source(manifest, settings) as listed:
        np.testing.assert_array_equal(numbered.voxels(0), listed.voxels(0))
        assert listed.scans["path"][0].endswith("case_0000.nii")
    with pytest.raises(NeuroclError, match="path_t1, path_t2"), open_source(tmp_path / "new/case_0000.nii", settings):
        pass
