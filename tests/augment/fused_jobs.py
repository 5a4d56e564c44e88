"""What test_fused.py runs in processes of its own: Triton chooses its interpreter once, as it is imported."""

import os

import torch

from neurocl.augment.backends import choice


def interpret():
    os.environ["TRITON_INTERPRET"] = "1"


def apply(plan, volumes, labels=None):
    from neurocl.augment.backends.fused import launch

    return launch.apply(plan, volumes, labels)


def self_check():
    return choice.disagreement(apply, torch.device("cpu"))


def compiled_for(architecture, cache, plan, volumes, labels):
    """The target and the size of the machine code of each kernel, typed as this batch would launch it."""
    os.environ["TRITON_CACHE_DIR"] = str(cache)
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import mangle_type

    from neurocl.augment.backends.fused import launch

    made = {}

    def compile_instead(kernel, grid, *arguments):
        given = dict(zip(kernel.arg_names, arguments, strict=True))
        signature = {name: mangle_type(value) for name, value in given.items()}
        source = triton.compiler.ASTSource(kernel, signature, {name: None for name in given if given[name] is None})
        code = triton.compile(source, GPUTarget("cuda", architecture, 32)).asm
        made[kernel.__name__] = code["ptx"].partition(".target ")[2][:5], len(code["cubin"])

    launch.launch = compile_instead
    launch.apply(plan, volumes, labels)
    return made
