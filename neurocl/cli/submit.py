import os
from typing import Annotated

import typer

from neurocl.cli.options import Trust

# Keys are read by neurocl.config, and unknown options are for sbatch.
CONTEXT = {"allow_extra_args": True, "ignore_unknown_options": True}


def command(
    context: typer.Context,
    time: Annotated[str, typer.Option(help="The limit of one job, such as 24h or 1-00:00:00.")],
    nodes: Annotated[int, typer.Option(min=1)] = 1,
    gpus_per_node: Annotated[int, typer.Option(min=0, help="One rank for each; 0 trains on the CPU.")] = 1,
    ranks_per_node: Annotated[int | None, typer.Option(min=1, help="With --gpus-per-node 0: CPU ranks.")] = None,
    max_jobs: Annotated[int, typer.Option(min=1, help="Stop requeueing after this many jobs.")] = 100,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the batch script, and submit nothing.")] = False,
    trust: Trust = False,
) -> None:
    """Train on Slurm, over as many jobs as it takes: neurocl submit RECIPE key=value ... --time 24h

    Other options, such as --partition, --account and --mem, go to sbatch. For ZeRO, add train.zero=zero2.
    """
    import logging

    from neurocl.config.recipe import read_arguments
    from neurocl.slurm.options import Allocation, parse_limit, split_words

    if dry_run:
        # The output is a script, to be redirected into a file.
        logging.getLogger("neurocl").setLevel(logging.WARNING)
    words, options = split_words(context.args)
    ranks = ranks_per_node or max(gpus_per_node, 1)
    allocation = Allocation(parse_limit(time), nodes, gpus_per_node, ranks, max_jobs, options)
    # Copied now, because importing torch points its caches at this node's folders.
    keys, variables = read_arguments([*words, *["--trust"] * trust]), dict(os.environ)

    from neurocl.training.submission import submit

    print(submit(keys, allocation, variables, dry_run))
