"""The report's plots."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from neurocl.evaluation.encoder.summary import FEATURES, Headline
from neurocl.evaluation.encoder.targets import Target
from neurocl.evaluation.metrics.scores import ENCODER
from neurocl.reporting.charts import BLUE, GREY, GUIDE, Chart, short

MAX_CURVE_POINTS = 100


def comparison(line: Headline, axes: Axes) -> None:
    figures = line.comparison["features"]
    for place, (name, figure) in enumerate(figures.items()):
        colour = BLUE if name == ENCODER else GREY
        axes.plot([figure["low"], figure["high"]], [-place, -place], color=colour, linewidth=2, alpha=0.5)
        axes.plot(figure["value"], -place, "o", color=colour)
    axes.axvline(figures[line.comparison["control"]]["value"], **GUIDE)
    axes.set_yticks(-np.arange(len(figures)), [FEATURES[name] for name in figures])
    axes.set_title(line._replace(topic=short(line.topic, 14)).title)
    if line.metric == "top1":
        axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))


def _curves(history: pd.DataFrame, title: str, names: Sequence[str], axes: Axes) -> None:
    for name in names:
        points = history[["step", name]].dropna().astype(float)
        points = points.groupby(np.arange(len(points)) // math.ceil(len(points) / MAX_CURVE_POINTS)).mean()
        style: Any = {"color": GREY, "linestyle": ":"} if "chance" in name else {"marker": "." * (len(points) < 30)}
        axes.plot(points["step"], points[name], label=name, linewidth=1.2, **style)
    axes.set(title=title, xlabel="step")
    axes.legend()


def training_curves(history: Sequence[Mapping[str, Any]]) -> list[Chart]:
    table = pd.DataFrame(list(history)).dropna(axis=1, how="all")
    groups = {"Training loss": ["loss", "chance"], "Validation loss": ["val_loss", "val_chance"]}
    groups["Retrieval"] = ["top1", "val_top1"] if "val_gallery" in table else []
    shown = {"val_gallery", *(name for names in groups.values() for name in names)}
    groups |= {name: [name] for name in table if name.startswith("val_") and name not in shown}
    present = {title: [name for name in names if name in table] for title, names in groups.items()}
    return [partial(_curves, table, title, names) for title, names in present.items() if names]


def embedding(points: np.ndarray, target: Target | None, axes: Axes) -> None:
    """`points [N, 2]`, coloured by the target."""
    axes.set(xticks=[], yticks=[], title=short(target.name) if target else "")
    style: Any = {"s": 14 if len(points) < 400 else 5, "linewidths": 0}
    if target is None:
        axes.scatter(*points.T, color=BLUE, **style)
    elif target.classes:
        colours, points = mpl.colormaps["tab10" if len(target.classes) <= 10 else "tab20"], points[target.usable]
        dots = [axes.scatter(*points[target.y == k].T, color=colours(k), **style) for k in range(len(target.classes))]
        if len(dots) <= 10:
            names = [short(name, 12) for name in target.classes]
            axes.legend(
                dots, names, loc="upper center", bbox_to_anchor=(0.5, 0), ncols=3, handletextpad=0, columnspacing=0.5
            )
    else:
        x, y = points[target.usable].T
        axes.figure.colorbar(axes.scatter(x, y, c=target.y, **style))
