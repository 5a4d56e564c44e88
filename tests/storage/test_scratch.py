import subprocess
import sys

from neurocl.storage.scratch import scratch_folder

KILLED_BEFORE_ITS_CLAIM = """
import os, pathlib, sys
from neurocl.storage import scratch

scratch.claim = lambda _: os._exit(0)
scratch.scratch_folder(pathlib.Path(sys.argv[1])).__enter__()
"""


def test_the_next_use_removes_a_dead_process_folder_and_spares_a_living_one(tmp_path):
    with scratch_folder(tmp_path) as living:
        subprocess.run([sys.executable, "-c", KILLED_BEFORE_ITS_CLAIM, tmp_path], check=True)
        assert len([*tmp_path.iterdir()]) == 2
        with scratch_folder(tmp_path) as new:
            assert {*tmp_path.iterdir()} == {living.parent, new.parent}
