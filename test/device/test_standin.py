"""Adding a device changes torch for the whole process, so the stand-in gets one of its own."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from test.problems import PROBLEMS
from test.standin import COMPILER


@pytest.mark.skipif(not shutil.which(COMPILER), reason=f"The stand-in needs the C++ compiler {COMPILER}.")
def test_this_folder_passes_on_the_standin():
    options = ["--device=sim", "--quiet", "--tb=short", "--color=no", "-p", "no:cacheprovider"]
    command, folder = [sys.executable, "-m", "pytest", *options], Path(__file__).parent
    finished = subprocess.run([*command, folder], cwd=folder.parents[1], capture_output=True, text=True)
    if finished.returncode:
        pytest.fail(
            f"{finished.stdout[-20_000:]}{finished.stderr[-5000:]}\nRepeat it: pytest --device sim {folder}", False
        )
    assert int(re.search(r"(\d+) passed", finished.stdout)[1]) > len(PROBLEMS)
