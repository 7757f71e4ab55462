import re

import matplotlib.pyplot as plt
import pytest
import torch
import torch.nn.functional as F

from docs.demo.__main__ import main
from docs.demo.measuring import TIMED, examine
from docs.demo.training import ResidualNet, digits

pytestmark = pytest.mark.no_default_device


def test_findings_agree_with_a_loop_over_images():
    torch.manual_seed(0)
    (x, y), _ = digits()
    model, x, y = ResidualNet(width=8).double(), x[:6].double(), y[:6]
    losses = F.cross_entropy(model(x), y, reduction="none")
    rows = [torch.autograd.grad(loss, list(model.parameters()), retain_graph=True) for loss in losses]
    gradients = {name: torch.stack(g).flatten(1) for (name, _), g in zip(model.named_parameters(), zip(*rows))}

    findings = examine(model, x, y)

    torch.testing.assert_close(findings.norms, torch.cat(list(gradients.values()), 1).norm(dim=1))
    assert len(findings.signal_to_noise) == 6
    for layer, ratio in findings.signal_to_noise.items():
        variance, mean = torch.var_mean(gradients[f"{layer}.weight"], dim=0, correction=0)
        assert ratio == pytest.approx(float(mean.square().sum() / variance.sum()))


def test_short_run_learns_and_shows_everything(tmp_path, capsys):
    main(width=8, epochs=6, rounds=1, picture=tmp_path / "demo.png")

    printed, progress = capsys.readouterr()
    assert float(re.search(r"others: (\S+)%", printed)[1]) > 90
    assert all(re.search(rf"^{type(extension).__name__} +\d", printed, re.MULTILINE) for extension in TIMED)
    assert "Training: 100%" in progress
    assert plt.imread(tmp_path / "demo.png").std() > 0.1
