"""The docs against the code: keys and their defaults, commands and flags, recipes, public names and links.

A table of keys has the columns `key` and `default`. A heading such as "key of `masked`, `hybrid`" confines it to those
tasks. A default is a code span; a cell without one says that the key is unset.
"""

import re
import shlex
from fractions import Fraction
from functools import cache
from typing import NamedTuple

import pytest
import typer
import yaml

import neurocl
from neurocl import extend
from neurocl.augment.settings import AugmentSettings
from neurocl.cli import build_app
from neurocl.config import flags as single_script
from neurocl.config.recipe import read_arguments
from neurocl.config.shipped import FOLDERS, shipped
from neurocl.models.segmentation.settings import NETWORKS
from neurocl.registry import ENCODERS, TASKS
from neurocl.slurm.options import split_words
from neurocl.training.resolve import resolve_alone
from tests.launching import ROOT

PAGES = {page: page.read_text() for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
SPAN = re.compile(r"`([^`]+)`")
FLAG = re.compile(r"(?<![\w-])--[a-z][\w-]*")
REQUIRED = {"data.store": "store", "train.steps": 1}
FLAGS_OF_OTHER_PROGRAMS = {
    "accelerate": ["--config_file", "--num_processes", "--machine_rank", "--main_process_ip", "--cpu"],
    "Slurm": ["--partition", "--account", "--mem", "--cpus-per-task", "--gres", "--signal", "--mail-type", "--batch"],
    "Slurm, refused": ["--array", "--ntasks", "--gpus", "--chdir", "--wrap"],
    "MONAI": ["--dataset_dir", "--output_dir", "--datalist"],
    "pip": ["--index-url"],
    "tensorboard": ["--logdir"],
}

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
each_task = pytest.mark.parametrize("task", TASKS.built_in)


class Row(NamedTuple):
    key: str
    tasks: list[str]
    cells: dict[str, str]


def prose(page):
    return BLOCK.sub("", PAGES[page])


def spans(*pages):
    return [span for page in pages for span in SPAN.findall(prose(page))]


def shell_lines(page):
    blocks = (text for language, text in BLOCK.findall(PAGES[page]) if language in ("", "sh", "bash"))
    return [line for text in blocks for line in text.replace("\\\n", " ").splitlines()]


@cache
def key_rows():
    rows = []
    for table in (table for page in PAGES for table in re.findall(r"(?:^\|.*\n)+", prose(page), re.MULTILINE)):
        header, _, *body = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
        if header[0].startswith("key") and header[1] == "default":
            for cells in body:
                named = dict(zip(header, cells, strict=True))
                rows += [Row(key, SPAN.findall(header[0]), named) for key in SPAN.findall(cells[0])]
    return rows


def row_of(key, task):
    """That of the table for the fewest tasks."""
    rows = [row for row in key_rows() if row.key == key and task in (row.tasks or [task])]
    return min(rows, key=lambda row: len(row.tasks or TASKS.built_in), default=None)


def says(cell, value):
    if not (literal := SPAN.match(cell)):
        return value in (None, "", [], {})
    stated = yaml.safe_load(literal[1])
    if isinstance(value, bool):
        return stated is value
    return float(Fraction(literal[1])) == value if isinstance(value, int | float) else stated == value


@cache
def defaults(task):
    """Each key of the task and of every network that it takes."""
    kind = TASKS.find(task).Settings
    families = {family: name for name, family in ENCODERS.built_in.items()}.values()
    networks = [{"model.name": name} for name in (*families, "torch.nn:Identity") if "model.args" in kind.keys()]  # noqa: SIM118
    found = {"model.args": {}, "model.plans": None} if networks else {}
    for network in [*networks, {}]:
        found |= kind.parse({"task.name": task, **REQUIRED, **network}).flat()
    assert found.keys() >= set(kind.keys())
    return found | dict.fromkeys(REQUIRED) | {"task.name": kind.parse(REQUIRED).task.name}


@cache
def commands():
    """Each command's flags."""
    parsers = typer.main.get_command(build_app()).commands
    flags = {name: {flag for each in parser.params for flag in each.opts} for name, parser in parsers.items()}
    older = [*single_script._RENAMED, *single_script._OTHERS, *single_script._SWITCHES]
    flags["train"] |= {"--trust", *(f"--{name}" for name in older)}
    return {name: set(filter(FLAG.fullmatch, own)) for name, own in flags.items()}


@each_task
def test_every_key_has_a_row_with_its_default(task):
    rows = {key: row_of(key, task) for key in defaults(task)}
    assert [key for key, row in rows.items() if row is None] == []
    assert {key: value for key, value in defaults(task).items() if not says(rows[key].cells["default"], value)} == {}


def test_the_strong_preset_is_as_documented():
    for name, value in AugmentSettings(preset="strong").flat().items():
        cells = row_of(f"augment.{name}", "contrastive").cells
        assert name == "preset" or says(cells.get("`strong`") or cells["default"], value), name


def test_each_row_is_a_key_of_the_tasks_that_its_table_names():
    for row in key_rows():
        has_it = [row.key in defaults(task) for task in row.tasks or TASKS.built_in]
        assert all(has_it) if row.tasks else any(has_it), row


@each_page
def test_no_key_is_unknown(page):
    keys = {key for task in TASKS.built_in for key in defaults(task)}
    known = keys | {key.rpartition(".")[0] for key in keys}
    sections = "|".join({key.partition(".")[0] for key in keys})
    code = "\n".join([*spans(page), *shell_lines(page)])
    named = re.findall(rf"(?<![\w./-])(?:{sections})(?:\.\w+)+(?![\w(])", code)
    others = r"model\.args\.\w+|train\.py|checkpoint\.pth|model\.(safetensors|onnx|pt2?)"
    # The example task's own key, and the attributes of a loaded model.
    others += {"extending.md": r"|task\.inverted_share", "api.md": r"|model\.(classes|values)"}.get(page.name, "")
    assert [key for key in named if key not in known and not re.fullmatch(others, key)] == []


@each_page
def test_no_flag_is_unknown(page):
    scripts = "".join(file.read_text() for file in (ROOT / "scripts").rglob("*") if file.suffix in (".py", ".sh"))
    of_scripts = re.findall(r'(?:add_argument\(\s*"|" = )(--[\w-]+)', scripts)
    known = {"--help", "--version", *of_scripts}.union(*commands().values(), *FLAGS_OF_OTHER_PROGRAMS.values())
    code = [*spans(page), *shell_lines(page)]
    assert set(FLAG.findall(" ".join(code))) - known == set()
    for name, rest in (found for text in code for found in re.findall(r"\bneurocl ([a-z]+)([^#;]*)", text)):
        passed_on = FLAGS_OF_OTHER_PROGRAMS["Slurm"] if name in ("submit", "study") else ()
        assert set(FLAG.findall(rest)) - commands()[name] - set(passed_on) == set(), name


@each_page
def test_the_training_commands_are_accepted(page):
    for line in shell_lines(page):
        found = re.search(r"(?:neurocl (train|submit|doctor)|train\.py) ([^#;]+)", line)
        # Left out: the synopsis, and code or plans from outside neurocl, which are absent or slow to import.
        if found and not re.search(r"\[RECIPE\]|\.name=[\w.]+:|\.plans=", line):
            words = shlex.split(found[2].replace("$k", "0").partition(" --gpu ")[0])
            resolve_alone(read_arguments(split_words(words)[0] if found[1] == "submit" else words))


def test_every_command_flag_recipe_and_network_is_named():
    everywhere = spans(*PAGES)
    files = [file.stem for folder in FOLDERS for file in shipped(folder).iterdir()]
    wanted = {*files, *TASKS.built_in, *ENCODERS.built_in, *NETWORKS, *(f"neurocl {name}" for name in commands())}
    assert wanted - set(everywhere) == set()
    code = " ".join([*everywhere, *(line for page in PAGES for line in shell_lines(page))])
    assert {"--version"}.union(*commands().values()) - set(FLAG.findall(code)) == set()


def test_the_public_names_are_listed():
    listed = {span.partition("(")[0] for span in spans(ROOT / "docs/api.md")}
    packages = {name: getattr(neurocl, name).__all__ for name in ("losses", "distributed")}
    names = [name for name in neurocl.__all__ if name not in packages]
    names += [f"{package}.{name}" for package, inner in packages.items() for name in inner]
    assert {name for name in listed if name.startswith("neurocl.")} == {f"neurocl.{n}" for n in [*names, "__version__"]}
    assert set(extend.__all__) <= listed


def anchors(page):
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """The file and the anchor of each."""
    found = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page))
    return [((page.parent / file).resolve() if file else page, anchor) for file, anchor in found]


@each_page
def test_links_and_paths_lead_somewhere(page):
    assert [link for link in links(page) if not link[0].exists() or (link[1] and link[1] not in anchors(link[0]))] == []
    paths = re.findall(r"(?<![\w/])(?:scripts|tests|accelerate_configs|constraints)/[\w./*-]*\w", PAGES[page])
    assert [path for path in paths if not any(ROOT.glob(path))] == []


def test_the_readme_lists_every_page():
    assert PAGES.keys() - {file for file, _ in links(ROOT / "README.md")} == {ROOT / "README.md"}


def test_the_pages_that_the_code_names_exist():
    sources = (file for folder in ("neurocl", "scripts", "tests") for file in (ROOT / folder).rglob("*.py"))
    named = {name for file in sources for name in re.findall(r"docs/[\w-]+\.md", file.read_text())}
    assert [name for name in named if not (ROOT / name).exists()] == []
