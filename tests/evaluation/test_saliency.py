import nibabel as nib
import numpy as np
import pandas as pd
import pytest

import neurocl
from tests.segmented import grid

pytestmark = pytest.mark.slow

SPOT = np.array([20, -14, 10])


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """Synthetic balls of noise, stored flipped and finer than the model's grid. The label is a spot's brightness."""
    folder, rng = tmp_path_factory.mktemp("planted"), np.random.default_rng(0)
    (affine, points), rows = grid((36, 36, 30), (-3, 3, 3.6), (0, 0, 0)), []
    for index, level in enumerate(rng.random(40)):
        spot = np.linalg.norm(points - SPOT, axis=-1) < 10
        image = (np.linalg.norm(points, axis=-1) < 48) * rng.normal(1, 0.3, spot.shape) + (level - 0.5) * spot
        nib.save(nib.Nifti1Image(image.astype(np.float32), affine), folder / f"{index}.nii")
        rows.append({"path": f"{index}.nii", "subject": f"s{index}", "level": level})
    pd.DataFrame(rows).to_csv(folder / "scans.csv", index=False)
    return neurocl.prepare(folder / "scans.csv", folder / "store", spacing=6, shape=(16, 16, 16), workers=1)


def explained(store, folder, keys):
    network = {"model.name": "resnet10", "model.width": 8, "model.stem": "light", "augment.preset": "off"}
    keys = (
        network
        | {"data.store": store, "task.target": "level", "run.dir": folder / "run", "eval.every_steps": 999}
        | keys
    )
    return neurocl.explain(neurocl.train("finetune", keys), store, folder / "out")


def misses(folder, maps):
    """How far from the spot the peak of each map lies, in millimetres."""
    images = [nib.load(folder / name) for name in maps]
    peaks = [nib.affines.apply_affine(i.affine, np.unravel_index(i.get_fdata().argmax(), i.shape)) for i in images]
    return np.linalg.norm(np.array(peaks) - SPOT, axis=1)


def test_the_map_finds_a_planted_signal_and_with_random_weights_it_does_not(store, tmp_path):
    learnt = explained(store, tmp_path / "learnt", {"train.steps": 100, "optim.lr": 2e-3})
    random = explained(store, tmp_path / "random", {"train.steps": 1, "optim.lr": 1e-12, "optim.min_lr": 0})
    table = pd.read_csv(learnt / "predictions.tsv", sep="\t")
    source, written = nib.load(table["path"][0]), nib.load(learnt / table["map"][0])
    assert written.shape == source.shape and np.allclose(written.affine, source.affine)
    assert len([*(learnt / "pictures").iterdir()]) == 40
    for maps in (["mean.nii.gz"], table["map"]):
        assert np.median(misses(learnt, maps)) < 12 < 24 < np.median(misses(random, maps))
