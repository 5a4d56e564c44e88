import subprocess
import sys
import zipfile

import pytest

from neurocl.config.shipped import FOLDERS, shipped
from tests.launching import BIN, ROOT, environment, launcher
from tests.runs import history, small_run


def run(*words, **options):
    return subprocess.run([str(word) for word in words], env=environment(), capture_output=True, text=True, **options)


def test_help_answers_without_torch():
    result = run(sys.executable, "-X", "importtime", "-m", "neurocl", "--help")
    assert result.returncode == 0
    assert "prepare" in result.stdout
    assert "torch" not in result.stderr


def test_a_mistake_gets_a_message_and_no_traceback():
    result = run(BIN / "neurocl", "train", "pretrain-cpuu")
    assert result.returncode == 1
    assert result.stderr == "error: pretrain-cpuu is neither a file nor a shipped recipe. Did you mean pretrain-cpu?\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "options", "said"),
    [
        ("4gpu", [], "4 gloo ranks on the CPU (no GPU in use), 1 thread(s) each, DDP, fp32"),
        (
            "cpu2_zero3",
            ["--mixed_precision", "bf16"],
            "2 gloo ranks on the CPU (no GPU in use), 1 thread(s) each, ZeRO-3, bf16",
        ),
    ],
)
def test_launch_files_work_from_any_folder(small_store, tmp_path, config, options, said):
    (tmp_path / "recipe.yaml").write_text("".join(f"{k}: {v}\n" for k, v in small_run(small_store, "run").items()))
    result = run(*launcher(config, *options), ROOT / "train.py", "recipe.yaml", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count(said) == 1
    assert len(history(tmp_path / "run")) == 4


@pytest.mark.slow
def test_a_run_without_zero_does_not_import_deepspeed(small_store, tmp_path):
    script = f"from neurocl.training.run import train; train({small_run(small_store, tmp_path)!r})"
    result = run(sys.executable, "-c", f"{script}; import sys; print('deepspeed' in sys.modules)")
    assert result.stdout.strip() == "False", result.stderr


@pytest.mark.slow
def test_the_wheel_holds_recipes_launch_files_and_templates(tmp_path):
    result = run(sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path, cwd=ROOT)
    assert result.returncode == 0, result.stderr
    names = set(zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist())
    assert names >= {f"neurocl/config/{folder}/{file.name}" for folder in FOLDERS for file in shipped(folder).iterdir()}
    sources = (path for path in (ROOT / "neurocl").rglob("*.*") if "__pycache__" not in path.parts)
    assert names >= {str(path.relative_to(ROOT)) for path in sources}
