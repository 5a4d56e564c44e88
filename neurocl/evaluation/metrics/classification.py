"""Figures of predicted classes and values."""

import numpy as np
from scipy.special import log_softmax
from sklearn import metrics


def class_figures(truth: np.ndarray, logits: np.ndarray, top_k: int | None = None) -> dict[str, float]:
    """Of class indices `truth [N]` and `logits [N, K]`. Precision, recall, F1 and AUC are plain means over classes.

    Precision and F1 count each class that is true or predicted somewhere, so false positives never vanish. Recall
    and AUC count the classes that are true somewhere; with only one of those there is no AUC.
    """
    scores, present = log_softmax(logits.astype(float), axis=1), np.unique(truth)
    own, predicted = scores[np.arange(len(truth)), truth], scores.argmax(1)
    figures = {
        "loss": -own.mean(),
        "accuracy": metrics.accuracy_score(truth, predicted),
        "precision": metrics.precision_score(truth, predicted, average="macro", zero_division=0),
        "recall": metrics.recall_score(truth, predicted, labels=present, average="macro"),
        "f1": metrics.f1_score(truth, predicted, average="macro", zero_division=0),
    }
    if len(present) > 1:
        figures["auc"] = np.mean([metrics.roc_auc_score(truth == k, np.nan_to_num(scores[:, k])) for k in present])
    if top_k and top_k < logits.shape[1]:
        figures[f"top{top_k}"] = metrics.top_k_accuracy_score(
            truth, np.nan_to_num(scores), k=top_k, labels=range(logits.shape[1])
        )
    return {name: float(value) if np.isfinite(logits).all() else np.nan for name, value in figures.items()}


def value_figures(truth: np.ndarray, predicted: np.ndarray) -> dict[str, float]:
    """Errors in the label's own unit. There is no R2 where the truth is constant."""
    errors = predicted - truth
    figures = {"mae": float(np.abs(errors).mean()), "rmse": float(np.sqrt(np.square(errors).mean()))}
    return figures | ({"r2": float(1 - np.square(errors).mean() / truth.var())} if np.ptp(truth) else {})
