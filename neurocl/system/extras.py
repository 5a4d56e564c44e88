"""The optional parts of the installation."""

from importlib.util import find_spec

from neurocl.errors import NeuroclError

_MODULES = {
    "deepspeed": ("deepspeed",),
    "sam": ("transformers", "peft"),
    "formats": ("SimpleITK", "pydicom"),
    "raw": ("SimpleITK", "deepbet", "nilearn"),
    "onnx": ("onnx", "onnxscript", "onnxruntime"),
}


def install_command(extra: str) -> str:
    """pip keeps the neurocl that is installed, wherever it came from, and adds what the extra lists."""
    return f'pip install "neurocl[{extra}]"'


def require_extra(extra: str, purpose: str) -> None:
    if missing := [module for module in _MODULES[extra] if find_spec(module) is None]:
        raise NeuroclError(f"{purpose} needs {' and '.join(missing)}. Run: {install_command(extra)}")
