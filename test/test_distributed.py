"""The outcomes of ranks.py, whose processes are started once."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from test import ranks


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    command, environment = [sys.executable, "-m", ranks.__name__, folder], os.environ | {"OMP_NUM_THREADS": "1"}
    finished = subprocess.run(command, cwd=Path(__file__).parents[1], env=environment, capture_output=True, text=True)
    return [json.loads(file.read_text()) for file in folder.glob("*.json")], finished.stderr[-3000:]


@pytest.mark.parametrize("case", ranks.CASES)
def test_on_both_ranks(launch, case):
    outcomes_by_rank, log = launch
    assert len(outcomes_by_rank) == 2, log
    for outcomes in outcomes_by_rank:
        assert outcomes.get(case) == "passed", outcomes.get(case, log)
