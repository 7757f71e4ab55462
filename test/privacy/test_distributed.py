"""Two gloo processes on the loopback interface, started once for all of distributed_cases.py."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("transformers")

from test.privacy import distributed_cases  # noqa: E402


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    command = [sys.executable, "-m", distributed_cases.__name__, folder]
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "OMP_NUM_THREADS": "1",
    }
    finished = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True)
    return [json.loads(file.read_text()) for file in folder.glob("*.json")], finished.stderr[-3000:]


@pytest.mark.parametrize("case", distributed_cases.CASES)
def test_on_both_ranks(launch, case):
    ranks, log = launch
    assert len(ranks) == 2, log
    for outcomes in ranks:
        assert outcomes.get(case) == "passed", outcomes.get(case, log)
