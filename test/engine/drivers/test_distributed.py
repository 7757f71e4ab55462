"""Two gloo processes on the loopback interface, started once for all of distributed_cases.py."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from test.engine.drivers.distributed_cases import CASES

TORCHRUN = "torch.distributed.run --nproc-per-node=2 --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0"


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    command = [
        sys.executable,
        "-m",
        *TORCHRUN.split(),
        "--local-addr=127.0.0.1",
        "-m",
        "test.engine.drivers.distributed_cases",
        folder,
    ]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    finished = subprocess.run(command, cwd=Path(__file__).parents[3], env=environment, capture_output=True, text=True)
    return [json.loads(file.read_text()) for file in folder.glob("*.json")], finished.stderr[-3000:]


@pytest.mark.parametrize("case", CASES)
def test_on_both_ranks(launch, case):
    ranks, log = launch
    assert len(ranks) == 2, log
    for outcomes in ranks:
        assert outcomes.get(case) == "passed", outcomes.get(case, log)
