"""Charts as SVG, one to a file, so that a narrow page can stack them."""

import base64
import io
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from neurocl.storage.atomic import write_bytes

Chart = Callable[[Axes], None]

BLUE, GREY = "#1c64d1", "#7d8590"
_COLOURS = (BLUE, "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
GUIDE: Any = {"color": GREY, "linewidth": 0.8, "linestyle": ":"}
_STYLE: Any = {
    "font.size": 9,
    "axes.titlesize": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "legend.frameon": False,
    "legend.fontsize": 8,
    # Labels come from the user's table: the browser sets them, and a dollar sign is no formula.
    "svg.fonttype": "none",
    "text.parse_math": False,
    "svg.hashsalt": "neurocl",
}


def colour(index: int) -> str:
    """For one of several lines. Readers who are colour-blind can tell these apart."""
    return _COLOURS[index % len(_COLOURS)]


def short(text: str, length: int = 20) -> str:
    text = "".join(letter if letter.isprintable() else " " for letter in text)
    return text if len(text) <= length else text[: length - 1] + "\N{HORIZONTAL ELLIPSIS}"


def as_svg(chart: Chart, size: tuple[float, float] = (3.7, 2.8)) -> bytes:
    """`size` is in inches."""
    image = io.BytesIO()
    with mpl.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(size, layout="constrained")
        chart(figure.subplots())
        figure.savefig(image, format="svg", metadata={"Date": None})
    return image.getvalue()


def data_address(content: bytes, kind: str = "svg+xml") -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def save_charts(folder: Path, charts: Mapping[str, Chart], size: tuple[float, float] = (3.7, 2.8)) -> list[str]:
    """Write each as NAME.svg, and return their data addresses."""
    folder.mkdir(parents=True, exist_ok=True)
    drawn = {name: as_svg(chart, size) for name, chart in charts.items()}
    for name, content in drawn.items():
        write_bytes(folder / f"{name}.svg", content)
    return [*map(data_address, drawn.values())]
