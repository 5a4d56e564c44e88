"""What the machine has, and whether the tests that need its GPUs pass."""

import os
import platform
import shutil
import subprocess
import sys
from importlib.metadata import PackageNotFoundError, version
from xml.etree import ElementTree

import psutil
import torch

from gpu_check.check import Check
from gpu_check.processes import ROOT
from neurocl.system.cores import allowed_cores
from neurocl.system.gpus import unusable_gpus


def _version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "missing"


def describe(check: Check) -> None:
    packages = ("torch", "torchvision", "accelerate", "deepspeed", "timm", "monai", "triton", "pytest")
    check.report("versions", python=platform.python_version(), **{name: _version(name) for name in packages})
    memory = psutil.virtual_memory().total
    check.report("host", system=platform.platform(), cores=allowed_cores(), memory_gb=memory / 1e9)
    if check.rehearsal:
        return check.report("gpus", "skipped", reason="a rehearsal")
    if shutil.which("nvidia-smi"):
        answer = subprocess.getoutput("nvidia-smi --query-gpu=driver_version --format=csv,noheader")
        check.report("driver", version=answer.partition("\n")[0])
    if (problem := unusable_gpus()) or not torch.cuda.is_available():
        return check.judge("gpus", False, error=problem or "This machine has no GPU.")
    nccl = ".".join(map(str, torch.cuda.nccl.version()))
    check.report("libraries", cuda=torch.version.cuda, cudnn=torch.backends.cudnn.version(), nccl=nccl)
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        works = torch.ones(2, device=f"cuda:{index}").sum().item() == 2
        facts = {"model": gpu.name, "capability": f"{gpu.major}.{gpu.minor}", "memory_gb": gpu.total_memory / 1e9}
        check.judge(f"gpu {index}", works, **facts)


def gpu_tests(check: Check) -> None:
    # Other test files may import packages that this machine lacks.
    files = [file for file in sorted(ROOT.glob("tests/**/test_*.py")) if "mark.gpu" in file.read_text()]
    # Launches come first, while pytest itself holds no GPU.
    files.sort(key=lambda file: "on_ranks" not in file.read_text())
    report = check.scratch / "junit.xml"
    options = ["-m", "gpu", "-v", "-p", "no:cacheprovider", "--continue-on-collection-errors", f"--junitxml={report}"]
    variables = os.environ | ({"NEUROCL_REHEARSE_GPU": "1"} if check.rehearsal else {})
    code = subprocess.run([sys.executable, "-m", "pytest", *options, *files], cwd=ROOT, env=variables).returncode
    outcomes = {"passed": [], "skipped": [], "failure": [], "error": []}
    for case in ElementTree.parse(report).iter("testcase"):
        outcomes[next((part.tag for part in case if part.tag in outcomes), "passed")].append(case.get("name"))
    counts = {f"tests_{outcome}": len(names) for outcome, names in outcomes.items()}
    check.judge("pytest -m gpu", code == 0 and bool(outcomes["passed"]), **counts)
    for name in (outcomes["failure"] + outcomes["error"])[:10]:
        check.judge(name, False)
