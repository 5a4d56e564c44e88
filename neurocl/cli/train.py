import atexit
import gc

import typer

from neurocl import api

# Keys and the single-script flags are read by neurocl.config.
CONTEXT = {"allow_extra_args": True, "ignore_unknown_options": True}


def command(context: typer.Context) -> None:
    """Start or resume a run: neurocl train RECIPE key=value ...

    RECIPE is a YAML file or a shipped name (`neurocl configs` lists them). With no arguments, this trains `demo`
    on a synthetic cohort. Example: neurocl train pretrain-cpu data.store=STORE run.dir=RUN train.steps=500
    """
    from neurocl.system.process import catching_signals

    # The exit comes out of budget.margin, and Python would spend it collecting the libraries' objects.
    atexit.register(gc.freeze)
    # First, because a signal may come during the seconds that the imports take.
    with catching_signals():
        from neurocl.config.recipe import read_arguments

        keys = read_arguments(context.args)

        from neurocl.engine.backend.launch import leave_ranks

        api.train(None, keys)
        leave_ranks()
