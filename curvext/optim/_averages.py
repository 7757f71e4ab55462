"""Running averages of Kronecker factors."""

from collections.abc import Mapping
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from curvext.kronecker._scope import bias_axis

Factors = dict[str, list[Tensor]]


class Averages(NamedTuple):
    """Each parameter's running factors, and the number of updates that they hold."""

    factors: Factors
    updates: dict[str, int]

    def updated(self, latest: Factors, decay: float) -> "Averages":
        """Return new averages that take in the latest factors. Factors of another layout start a new average."""
        merged = Averages(self.factors | latest, self.updates | dict.fromkeys(latest, 1))
        for name, factors in latest.items():
            if [factor.shape for factor in self.factors.get(name, ())] == [factor.shape for factor in factors]:
                merged.updates[name] += self.updates[name]
                rate = (1 - decay) / (1 - decay ** merged.updates[name])  # The weights add up to 1 from the start.
                merged.factors[name] = [old.to(new).lerp(new, rate) for old, new in zip(self.factors[name], factors)]
        return merged


def restored(state: Mapping[str, Any], model: nn.Module) -> Averages:
    """Copy the averages out of a stored state. Each must be that of a parameter, alone or joined with a bias."""
    parameters, averages = dict(model.named_parameters()), Averages({}, {})
    for name, factors in state["factors"].items():
        parameter, sizes = parameters.get(name), [len(factor) for factor in factors]
        if parameter is None or (prod(sizes) != parameter.numel() and bias_axis(sizes, parameter) is None):
            raise ValueError(f"The model has no parameter {name} of the stored size. Load it into the same model.")
        dtype = torch.promote_types(parameter.dtype, torch.float32)
        averages.factors[name] = [factor.to(parameter.device, dtype, copy=True) for factor in factors]
        averages.updates[name] = int(state["updates"][name])
    return averages
