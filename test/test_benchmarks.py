"""The harness must tell a right result from a wrong one, outlive a contender that fails, and show each loss."""

import math
import sys
from collections import Counter
from functools import partial

import pytest
import torch

from benchmarks import table
from benchmarks.agreement import MissingResult, WrongValue, require_agreement
from benchmarks.contenders import CONTENDERS, FIRST_ORDER
from benchmarks.contenders.common import kronecker_layers
from benchmarks.isolation import Failure, isolated, preload
from benchmarks.quantities import QUANTITIES, STATISTICS
from benchmarks.race import Race
from benchmarks.record import RESULTS, ROOT, Record, Row
from benchmarks.rounds import PLAIN, best_seconds
from benchmarks.score import contests
from benchmarks.trial import Trial
from benchmarks.workloads import WORKLOADS

pytestmark = [
    pytest.mark.no_default_device,
    pytest.mark.skipif(sys.platform != "linux", reason="the harness reads /proc"),
]

CHECKED = [("3c3d", name, "vmap") for name in sorted(FIRST_ORDER | {"DiagGGNMC"})] + [
    ("small_mlp", name, contender)
    for name, quantity in QUANTITIES.items()
    for contender in ("curvext", "vmap", "jvp")
    if quantity.group != STATISTICS and name in CONTENDERS[contender].offers
]


@pytest.mark.parametrize(("workload", "name", "contender"), CHECKED)
def test_check_passes_right_results_only(workload, name, contender):
    quantity, task = QUANTITIES[name], WORKLOADS[workload].build(scale=1 / 8)
    reference = quantity.references(task)[name]
    results = CONTENDERS[contender].prepare(task, name)()

    require_agreement(quantity.digest(task, results), reference)
    for factor in (2, torch.nan):
        with pytest.raises(WrongValue):
            require_agreement(quantity.digest(task, {key: factor * value for key, value in results.items()}), reference)


def test_check_needs_every_parameter():
    with pytest.raises(MissingResult):
        QUANTITIES["Variance"].digest(WORKLOADS["mlp"].build(), {})


def test_a_peer_may_not_leave_out_recurrent_factors():
    with pytest.raises(MissingResult, match="lstm.weight_ih_l0"):
        kronecker_layers(WORKLOADS["lstm"].build())


def test_a_failing_process_is_reported():
    preload(["benchmarks.trial", "torch._dynamo"])  # Or each process imports torch anew.
    with pytest.raises(Failure, match="out of memory"):
        isolated(torch.empty, 2**50)
    with pytest.raises(Failure, match="time limit"):
        isolated(Trial("mlp").start, "vmap", "BatchGrad", None, 1e-3)


def test_a_row_goes_on_past_a_failure():
    preload(["benchmarks.trial", "torch._dynamo"])
    with Race(Trial("small_mlp"), budget=1e-3) as race:
        cells = race.row("KFLR", ["vmap", "curvext"])

    assert cells["vmap"]["failure"] == "error"
    assert cells["curvext"].keys() == {"peak_bytes", "seconds", "ratio"}
    assert cells["curvext"]["ratio"] == cells["curvext"]["seconds"] / race.plain["seconds"]


@pytest.mark.parametrize(
    ("seconds", "expected"),
    [
        ({PLAIN: 0.1, "ours": 0.15, "close": 0.25, "slow": 9, "broken": math.inf}, [3, 3, 3, 1, 1]),
        ({PLAIN: 0.001, "ours": 0.002, "slow but short": 0.02}, [5, 5, 5]),
        ({PLAIN: 5, "ours": 6}, [1, 1]),
        ({PLAIN: 1, "broken": math.inf}, [1, 1]),
    ],
)
def test_rounds_keep_to_their_budget(seconds, expected):
    taken = Counter()

    def turn(name):
        taken[name] += 1
        return seconds[name] * (1 if taken[name] == 1 else 2)

    assert best_seconds({name: partial(turn, name) for name in seconds}, budget=1) == seconds
    assert list(taken.values()) == expected


@pytest.mark.parametrize(
    ("ratios", "lost"),
    [
        ({"curvext": 3, "curvext_compiled": 1, "vmap": 4, "vmap_compiled": 2}, []),
        ({"curvext": 3, "vmap": 4, "vmap_compiled": 2}, [("curvext", "vmap_compiled")]),
        ({"curvext": 1, "curvext_compiled": 3, "vmap": 2}, [("curvext_compiled", "vmap")]),
        ({"curvext": None, "ghost": 9, "vmap": None}, [("curvext", "ghost")]),
    ],
)
def test_which_cells_are_lost(ratios, lost):
    cells = {name: {"ratio": ratio} if ratio else {"failure": "error"} for name, ratio in ratios.items()}
    assert [(c.ours, c.peer) for c in contests(Row("lora", "ClippedGrad", cells)) if c.outcome == "loss"] == lost


@pytest.mark.parametrize(("peer", "outcome"), [(1.6, "loss"), (1.7, "tie"), (2.0, "tie"), (2.3, "tie"), (2.5, "win")])
def test_figures_within_a_fifth_are_a_tie(peer, outcome):
    (contest,) = contests(Row("mlp", "KFAC", {"curvext": {"ratio": 2.0}, "asdl": {"ratio": peer}}))
    assert contest.outcome == outcome


def test_the_manual_shows_its_data_file():
    record = Record(RESULTS)
    assert table.render(record, "images/benchmarks.png") in (ROOT / "docs/benchmarks.md").read_text("utf-8")

    outcomes = Counter(c.outcome for row in record.rows() for c in contests(row) if c.measure == "time")
    claim = "faster than the best of them in {win}, ties in {tie} and is slower in {loss}".format_map(outcomes)
    assert claim in " ".join((ROOT / "README.md").read_text("utf-8").split())


def test_partial_runs_add_up_on_the_page_with_their_losses(tmp_path):
    path, page = tmp_path / "results.json", tmp_path / "page.md"
    weighed = {
        ("statistics",): {"peak_bytes": 10e6},
        ("KFAC", "curvext"): {"peak_bytes": 20e6},
        ("KFAC", "backpack"): {"failure": "time limit", "detail": "too slow"},
        ("KFAC", "asdl"): {"failure": "error", "detail": "no such layer"},
        ("privacy",): {"peak_bytes": 10e6},
        ("PrivateStep", "curvext"): {"peak_bytes": 15e6},
        ("PrivateStep", "ghost"): {"peak_bytes": 12e6},
    }
    timed = {("statistics",): {"seconds": 0.01}, ("KFAC", "curvext"): {"ratio": 3}, ("KFAC", "backpack"): {"ratio": 2}}
    for cells in (weighed, timed):
        record = Record(path, "Some processor")
        for key, cell in cells.items():
            record.put("mlp", *key, cell=cell)
        record.save()
    page.write_text(f"before\n{table.START}\nstale\n{table.END}\nafter")

    table.fill_page(page, table.render(Record(path), "chart.png"))

    text = page.read_text()
    assert "Hardware: Some processor" in text and "| time | 0 | 0 | 1 |" in text
    assert "| mlp | 10 MB | 15 MB | not run | 12 MB | not run |" in text
    assert "| BackPACK | 1 of 1 | none |" in text and "| ASDL | 0 of 1 | error (1) |" in text
    assert "| mlp | KFAC | 3.00× | 2.00× (BackPACK) |" in text
    assert "| mlp | private step | 15 MB | 12 MB (Opacus ghost) |" in text
    assert text.startswith("before") and text.endswith("after") and "stale" not in text
