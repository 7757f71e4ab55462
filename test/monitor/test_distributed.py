"""Two gloo processes on the loopback interface run distributed_cases.py."""

import os
import subprocess
import sys
from pathlib import Path


def test_on_both_ranks(tmp_path):
    command, environment = [sys.executable, "-m", "test.monitor.distributed_cases", tmp_path], {"OMP_NUM_THREADS": "1"}
    finished = subprocess.run(
        command, cwd=Path(__file__).parents[2], env=os.environ | environment, capture_output=True, text=True
    )
    assert len(list(tmp_path.glob("*.passed"))) == 2, finished.stderr[-4000:]
