"""What each of two gloo processes on the loopback interface runs: the cases of all folders, each from the same seed."""

import json
import os
import sys
import traceback
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from test.engine.drivers import distributed_cases as engine
from test.engine.drivers import sharded_cases as sharded
from test.influence import distributed_cases as influence
from test.monitor import distributed_cases as monitor
from test.optim import distributed_cases as optim
from test.privacy import distributed_cases as privacy
from test.support import forget_old_objects

CASES = engine.CASES | sharded.CASES | influence.CASES | optim.CASES | monitor.CASES | privacy.CASES


def main(rank, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    dist.init_process_group("gloo", Path(folder, "store").as_uri(), timedelta(seconds=60), world_size=2, rank=rank)
    outcomes = {}
    for name, case in CASES.items():
        forget_old_objects()
        torch.set_default_dtype(torch.float32)
        torch.manual_seed(0)
        try:
            case()
            outcomes[name] = "passed"
        except (Exception, pytest.fail.Exception):
            outcomes[name] = traceback.format_exc()
        Path(folder, f"{rank}.json").write_text(json.dumps(outcomes))
        dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":  # Forked ranks share the imports, which take longer than most cases.
    os.environ.update(GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo", MASTER_ADDR="127.0.0.1")
    method = "fork" if sys.platform == "linux" else "spawn"
    torch.multiprocessing.start_processes(main, (sys.argv[1],), 2, start_method=method)
