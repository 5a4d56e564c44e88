"""The report's plots, each as a data address of an SVG image."""

import base64
import io
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from neurocl.evaluation.encoder.probes import Predictions
from neurocl.evaluation.encoder.summary import FEATURES, Headline
from neurocl.evaluation.encoder.targets import Target
from neurocl.evaluation.metrics.scores import ENCODER

Panel = Callable[[Axes], None]

MAX_COLUMNS = 4
MAX_CURVE_POINTS = 100
_BLUE, _GREY = "#1c64d1", "#7d8590"
_STYLE: Any = {
    "font.size": 9,
    "axes.titlesize": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": _GREY,
    "legend.frameon": False,
    "legend.fontsize": 8,
    # Labels come from the user's table: the browser sets them, and a dollar sign is no formula.
    "svg.fonttype": "none",
    "text.parse_math": False,
    "svg.hashsalt": "neurocl",
}


def draw(panels: Sequence[Panel], height: float = 2.6, share_labels: bool = False) -> str | None:
    if not panels:
        return None
    rows, image = math.ceil(len(panels) / MAX_COLUMNS), io.BytesIO()
    columns = max(math.ceil(len(panels) / rows), 3)
    with mpl.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure((11.5, height * rows), layout="constrained")
        grid = figure.subplots(rows, columns, squeeze=False, sharey=share_labels).flatten()
        for panel, axes in zip(panels, grid, strict=False):
            panel(axes)
        for axes in grid[len(panels) :]:
            axes.set_visible(False)
        figure.savefig(image, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()


def _short(text: str, length: int = 20) -> str:
    text = "".join(letter if letter.isprintable() else " " for letter in text)
    return text if len(text) <= length else text[: length - 1] + "\N{HORIZONTAL ELLIPSIS}"


def comparison(line: Headline, axes: Axes) -> None:
    figures = line.comparison["features"]
    for place, (name, figure) in enumerate(figures.items()):
        colour = _BLUE if name == ENCODER else _GREY
        axes.plot([figure["low"], figure["high"]], [-place, -place], color=colour, linewidth=2, alpha=0.5)
        axes.plot(figure["value"], -place, "o", color=colour)
    axes.axvline(figures[line.comparison["control"]]["value"], color=_GREY, linewidth=0.8, linestyle=":")
    axes.set_yticks(-np.arange(len(figures)), [FEATURES[name] for name in figures])
    axes.set_title(line._replace(topic=_short(line.topic, 14)).title)
    if line.metric == "top1":
        axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))


def _curves(history: pd.DataFrame, title: str, names: Sequence[str], axes: Axes) -> None:
    for name in names:
        points = history[["step", name]].dropna().astype(float)
        points = points.groupby(np.arange(len(points)) // math.ceil(len(points) / MAX_CURVE_POINTS)).mean()
        style: Any = {"color": _GREY, "linestyle": ":"} if "chance" in name else {"marker": "." * (len(points) < 30)}
        axes.plot(points["step"], points[name], label=name, linewidth=1.2, **style)
    axes.set(title=title, xlabel="step")
    axes.legend()


def training_curves(history: Sequence[Mapping[str, Any]]) -> list[Panel]:
    table = pd.DataFrame(list(history)).dropna(axis=1, how="all")
    groups = {"Training loss": ["loss", "chance"], "Validation loss": ["val_loss", "val_chance"]}
    groups["Retrieval"] = ["top1", "val_top1"] if "val_gallery" in table else []
    shown = {"val_gallery", *(name for names in groups.values() for name in names)}
    groups |= {name: [name] for name in table if name.startswith("val_") and name not in shown}
    present = {title: [name for name in names if name in table] for title, names in groups.items()}
    return [partial(_curves, table, title, names) for title, names in present.items() if names]


def embedding(points: np.ndarray, target: Target | None, axes: Axes) -> None:
    """`points [N, 2]`, coloured by the target."""
    axes.set(xticks=[], yticks=[], title=_short(target.name) if target else "")
    style: Any = {"s": 14 if len(points) < 400 else 5, "linewidths": 0}
    if target is None:
        axes.scatter(*points.T, color=_BLUE, **style)
    elif target.classes:
        colours, points = mpl.colormaps["tab10" if len(target.classes) <= 10 else "tab20"], points[target.usable]
        dots = [axes.scatter(*points[target.y == k].T, color=colours(k), **style) for k in range(len(target.classes))]
        if len(dots) <= 10:
            names = [_short(name, 12) for name in target.classes]
            axes.legend(
                dots, names, loc="upper center", bbox_to_anchor=(0.5, 0), ncols=3, handletextpad=0, columnspacing=0.5
            )
    else:
        x, y = points[target.usable].T
        axes.figure.colorbar(axes.scatter(x, y, c=target.y, **style))


def predicted_against_true(target: Target, predictions: Predictions, axes: Axes) -> None:
    """Of the first repeat, since an average over repeats would be an ensemble."""
    predicted, count = predictions.linear[0], len(target.classes)
    axes.set(title=_short(target.name), xlabel="true", ylabel="predicted")
    if not count:
        ends = [target.y.min(), target.y.max()]
        axes.plot(ends, ends, color=_GREY, linewidth=0.8, linestyle=":")
        axes.scatter(target.y, predicted, s=10, color=_BLUE, alpha=0.6, linewidths=0)
        return
    counts = np.bincount(predicted.argmax(1) * count + target.y, minlength=count**2).reshape(count, count)
    shares, names = counts / counts.sum(0), [_short(name, 10) for name in target.classes]
    axes.pcolormesh(range(count), range(count), shares, cmap="Blues", vmin=0, vmax=1)
    axes.set_xticks(range(count), names, rotation=90 * (count > 3))
    axes.set_yticks(range(count), names)
    for (row, column), value in np.ndenumerate(counts if count <= 8 else []):
        colour = "white" if shares[row, column] > 0.6 else "black"
        axes.text(column, row, str(value), ha="center", va="center", color=colour)
