import os
from pathlib import Path
from typing import Annotated

import typer

from neurocl.cli.options import Trust
from neurocl.errors import NeuroclError

# Keys are read by neurocl.config, and with --submit unknown options are for sbatch.
CONTEXT = {"allow_extra_args": True, "ignore_unknown_options": True}


def command(
    context: typer.Context,
    out: Annotated[Path, typer.Option(help="The folder for the runs and the report.")],
    pretrained: Annotated[
        list[Path] | None, typer.Option("--from", help="A pretrained model to start from; repeat for more.")
    ] = None,
    unlabelled: Annotated[Path | None, typer.Option(help="Segmentation: a store for a mean teacher.")] = None,
    combined: Annotated[bool, typer.Option("--combined", help="Also each --from with --unlabelled.")] = False,
    longer: Annotated[float | None, typer.Option(help="Also train from scratch for this many times as long.")] = None,
    labelled: Annotated[str, typer.Option(help="Numbers of labelled subjects, such as 2,8,all.")] = "all",
    folds: Annotated[int, typer.Option(help="With 1, the store's test split is scored.")] = 5,
    seeds: int = 1,
    rates: Annotated[str, typer.Option(help="Learning rates from which every run chooses, such as 1e-3,3e-4.")] = "",
    keep_models: Annotated[bool, typer.Option("--keep-models", help="Export each scored model.")] = False,
    assume_unlabelled: Annotated[
        bool, typer.Option("--assume-unlabelled", help="Where a model's card is silent, it saw no labels.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check, and say the runs and the disk.")] = False,
    submit: Annotated[bool, typer.Option("--submit", help="Run as a Slurm array.")] = False,
    time: Annotated[str | None, typer.Option(help="With --submit: the limit of one job, such as 2h.")] = None,
    gpus_per_node: Annotated[int, typer.Option(min=0, max=1, help="With --submit: 0 trains on the CPU.")] = 1,
    trust: Trust = False,
) -> None:
    """Ask whether pretraining helps: neurocl study RECIPE key=value ... --from MODEL --out DIR

    Trains the recipe from scratch and from each model, on the same folds, and reports the paired differences.
    The same command continues a study. With --submit, other options, such as --partition, go to sbatch.
    """
    from neurocl.config.recipe import read_arguments
    from neurocl.slurm.options import Allocation, parse_limit, split_words
    from neurocl.studies.options import read_options

    words, for_sbatch = split_words(context.args)
    if submit != (time is not None):
        raise NeuroclError("--submit and --time, the limit of one job, go together.")
    if for_sbatch and not submit:
        raise NeuroclError(f"No such option: {for_sbatch[0][0]}. Options for sbatch need --submit.")
    if all("=" in word for word in words):
        raise NeuroclError("Name a recipe, such as `finetune` or `segment-few-cpu`.")
    if any(word.lower().startswith("run.dir=") for word in words):
        raise NeuroclError("A study cannot take run.dir: its runs go into --out.")
    slurm = None
    if time is not None:
        # Copied now, because importing torch points its caches at this node's folders.
        slurm = Allocation(parse_limit(time), gpus_per_node=gpus_per_node, sbatch_options=for_sbatch), dict(os.environ)
    given = {"pretrained": pretrained or (), "unlabelled": unlabelled, "combined": combined, "labelled": labelled}
    repeats = {"folds": folds, "seeds": seeds, "rates": rates, "longer": longer}
    options = read_options({**given, **repeats, "keep_models": keep_models, "assume_unlabelled": assume_unlabelled})
    keys = read_arguments([*words, *["--trust"] * trust])

    from neurocl.studies.running import run_study

    run_study(keys, out, options, dry_run, slurm)
