"""`neurocl export` for other tools."""

from pathlib import Path

from neurocl.errors import NeuroclError
from neurocl.models.exchange.outgoing.bundle import write_bundle
from neurocl.models.exchange.outgoing.graphs import write_onnx, write_program
from neurocl.models.exchange.outgoing.nnunet import write_checkpoint
from neurocl.models.exchange.outgoing.portable import portable
from neurocl.models.saved.export import exporting, public_card
from neurocl.models.saved.loading import SavedModel
from neurocl.models.saved.readme import write_readme
from neurocl.storage.atomic import write_json

MAIN_FILES = {"onnx": "model.onnx", "torch": "model.pt2", "monai": "configs/inference.json", "nnunet": "checkpoint.pth"}


def write_for_tool(saved: SavedModel, out: Path, kind: str, overwrite: bool) -> None:
    if kind not in MAIN_FILES:
        raise NeuroclError(f"--format {kind} is not one of neurocl, {', '.join(MAIN_FILES)}.")
    with exporting(saved, out, overwrite, (MAIN_FILES[kind], "card.json")) as aside:
        file, preprocessing = aside / MAIN_FILES[kind], saved.preprocessing.model_dump(mode="json")
        model = write_checkpoint(saved, file) if kind == "nnunet" else portable(saved)
        if kind == "monai":
            model = write_bundle(saved, model, aside)
        elif kind != "nnunet":
            write = write_onnx if kind == "onnx" else write_program
            write(model, file, model.description() | {"preprocessing": preprocessing})
        write_json(aside / "card.json", public_card(saved) | {"format": kind} | model.description())
        write_readme(saved, aside, out, kind, model.description())
