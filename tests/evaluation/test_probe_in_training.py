import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from neurocl.data.store import open_store
from neurocl.errors import NeuroclError
from neurocl.evaluation.encoder.probes import fit_probes
from neurocl.models.saved.loading import open_model
from neurocl.training.run import train
from tests.launching import on_ranks
from tests.runs import build_task, history, initial_model, small_run


def probe_figures(store):
    cases = [small_run(store, "unused", {"task.probe": column}) for column in ("age", "sex")]
    with torch.no_grad():
        return [build_task(keys).evaluate(initial_model(keys).eval(), torch.device("cpu")) for keys in cases]


@pytest.mark.slow
def test_the_probe_is_fitted_on_training_subjects_scored_on_validation_and_logged(small_store, tmp_path):
    train(small_run(small_store, tmp_path, {"task.probe": "age", "eval.metric": "val_probe_mae"}))
    store, encoder = open_store(small_store), open_model(tmp_path).encoder()
    fitted, scored, age = store.rows("train")[::2], store.rows("val")[::2], store.label("age").to_numpy()
    features = [encoder(torch.stack([store[row] for row in rows])).detach().numpy() for rows in (fitted, scored)]
    expected = abs(fit_probes(features[0], age[fitted], fitted, features[1]).linear - age[scored]).mean()
    assert history(tmp_path)[-1]["val_probe_mae"] == pytest.approx(expected, rel=1e-3)
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert events.Scalars("validation/val_probe_mae")[-1].value == pytest.approx(expected, rel=1e-3)


@pytest.mark.slow
def test_ranks_agree_with_each_other_and_with_one_process(small_store):
    first, second = on_ranks(probe_figures, small_store)
    assert first == second
    assert "val_probe_mae" in first[0] and "val_probe_auc" in first[1]
    assert first == [pytest.approx(figures, rel=1e-3) for figures in probe_figures(small_store)]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"task.probe": "agee"}, "task.probe=agee: .*Did you mean age"),
        ({"task.probe": "age", "task.train_fraction": 1}, "among the validation subjects"),
    ],
)
def test_a_probe_that_cannot_run_is_refused_before_training(small_store, tmp_path, keys, message):
    with pytest.raises(NeuroclError, match=message):
        build_task(small_run(small_store, tmp_path, keys))
