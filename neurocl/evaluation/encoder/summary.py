"""The results in words and tables, for the terminal and the report alike."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from neurocl.evaluation.metrics.scores import ENCODER
from neurocl.evaluation.metrics.wording import METRICS, listed, with_interval

FEATURES = {
    ENCODER: "Encoder",
    "untrained": "Untrained",
    "untrained_pooled": "Untrained, pooled",
    "untrained_unpooled": "Untrained, unpooled",
    "voxels": "Voxels",
    "outline": "Outline",
    "chance": "Mean or chance",
}
PAIRS = {"scans": "a subject's other scans", "views": "another mild view of the same scan"}
Results = Mapping[str, Any]


class Headline(NamedTuple):
    """The comparison that decides one question."""

    topic: str
    metric: str
    comparison: Mapping[str, Any]

    @property
    def title(self) -> str:
        direction = "lower" if self.metric == "mae" or self.topic == "site" else "higher"
        return f"{self.topic}: {METRICS[self.metric]}, {direction} is better"


def _probe_headlines(results: Results) -> list[Headline]:
    return [Headline(name, *next(iter(probe["linear"].items()))) for name, probe in results["probes"].items()]


def headlines(results: Results) -> list[Headline]:
    """Each linear probe's first metric, then top-1 retrieval."""
    top1 = results["retrieval"]["all"]["metrics"]["top1"]
    return [*_probe_headlines(results), Headline("retrieval", "top1", top1)]


def verdict(results: Results) -> dict[str, Any]:
    """Labels decide. Retrieval is what pretraining practises, so winning it says little about usefulness."""
    outcomes = {line.topic: line.comparison["outcome"] for line in _probe_headlines(results) if line.topic != "site"}
    better, others = ([name for name in outcomes if (outcomes[name] == "better") == won] for won in (True, False))
    if not outcomes:
        text = "No label could be probed, so it is open whether the encoder is useful."
    elif not better:
        text = f"The encoder is no better than the controls on {listed(others)}."
    else:
        rest = f", and is no better on {listed(others)}" if others else ""
        text = f"The encoder beats the controls on {listed(better)}{rest}."
    if worse := [name for name in others if outcomes[name] == "worse"]:
        text += f" The best control beats it {'there' if worse == others else 'on ' + listed(worse)}."
    retrieval = {"better": "better than", "tie": "no better than", "worse": "worse than"}
    text += f" It tells subjects apart {retrieval[headlines(results)[-1].comparison['outcome']]} the best control."
    return {"text": text, "better": better, "no_better": others}


def penalty_notes(probes: Results) -> list[str]:
    """The grid's ends are its two limits, so a wider one would not help; but each says something of the features."""
    meanings = {
        "weakest": "is the weakest of its grid (in effect none)",
        "strongest": "is the strongest of its grid (it found no signal)",
    }
    notes = []
    for target, probe in probes.items():
        for edge, meaning in meanings.items():
            if names := [FEATURES[name] for name, shares in probe["penalty_at_edge"].items() if shares[edge] >= 0.5]:
                notes.append(f"In most folds the penalty of the {target} probe {meaning} for: {'; '.join(names)}.")
    return notes


def print_results(results: Results) -> None:
    console, lines = Console(highlight=False), headlines(results)
    for line in lines:
        comparison, title = line.comparison, line.title
        if line is lines[-1]:
            found = results["retrieval"]
            title += f" ({PAIRS[found['pairs']]}, among {found['all']['gallery']})"
        table = Table("Features", "Figure (95% interval)", box=box.SIMPLE_HEAD, show_edge=False)
        for name, figure in comparison["features"].items():
            table.add_row(FEATURES[name], with_interval(figure, line.metric), style="bold" if name == ENCODER else "")
        difference = with_interval(comparison["difference"], line.metric, "+")
        table.add_row(f"Encoder - {FEATURES[comparison['control']]}", f"{difference}: {comparison['outcome']}")
        console.print(Text(f"\n{title}", "bold"), table)
    notes = "".join(f"- {note}\n" for note in results["notes"])
    console.print(Text.assemble(f"\n{notes}\n", (results["verdict"]["text"], "bold")), soft_wrap=True)
