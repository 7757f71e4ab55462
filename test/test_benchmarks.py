"""The harness must tell a right result from a wrong one, and outlive a contender that fails."""

import sys

import pytest
import torch

from benchmarks import table
from benchmarks.agreement import MissingResult, WrongValue, require_agreement
from benchmarks.contenders import CONTENDERS
from benchmarks.isolation import Failure, isolated, preload
from benchmarks.quantities import QUANTITIES
from benchmarks.record import Record
from benchmarks.trial import Trial
from benchmarks.workloads import WORKLOADS

pytestmark = [
    pytest.mark.no_default_device,
    pytest.mark.skipif(sys.platform != "linux", reason="the harness reads /proc"),
]


@pytest.mark.parametrize("name", sorted(CONTENDERS["vmap"].offers))
def test_check_passes_right_results_only(name):
    quantity, task = QUANTITIES[name], WORKLOADS["3c3d"].build(scale=1 / 8)
    reference = quantity.references(task)[name]
    results = CONTENDERS["vmap"].prepare(task, name)()

    require_agreement(quantity.digest(task, results), reference)
    for factor in (2, torch.nan):
        with pytest.raises(WrongValue):
            require_agreement(quantity.digest(task, {key: factor * value for key, value in results.items()}), reference)


def test_check_needs_every_parameter():
    with pytest.raises(MissingResult):
        QUANTITIES["Variance"].digest(WORKLOADS["mlp"].build(), {})


def test_a_failing_process_is_reported():
    preload(["benchmarks.trial"])  # Or each process imports torch anew.
    with pytest.raises(Failure, match="out of memory"):
        isolated(torch.empty, 2**40)
    with pytest.raises(Failure, match="time limit"):
        isolated(Trial("mlp", scale=1, budget=0, limit=1e-3).contender, "vmap", "BatchGrad")


def test_saved_results_reach_the_page_with_losses_marked(tmp_path):
    record = Record(tmp_path, scale=1)
    record.put("mlp", cell={"seconds": 0.01, "peak_bytes": 1e6})
    record.put("mlp", "KFAC", "curvext", cell={"ratio": 3, "peak_bytes": 2e6})
    record.put("mlp", "KFAC", "backpack", cell={"ratio": 2, "peak_bytes": 5e6})
    record.put("mlp", "KFAC", "asdl", cell={"failure": "error", "detail": "no such layer"})
    page = tmp_path / "page.md"
    page.write_text(f"before\n{table.START}\nstale\n{table.END}\nafter")

    table.fill_page(page, table.render(Record(tmp_path, scale=1), "chart.png"))

    text = page.read_text()
    assert "| KFAC | 3.00× · 2 MB ▼ time | **2.00× · 5 MB** | – | – | – | not run | ✗ error |" in text
    assert text.startswith("before") and text.endswith("after") and "stale" not in text
