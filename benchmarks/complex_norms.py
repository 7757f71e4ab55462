"""Gradient norms of networks with complex parameters, beside `vmap`.

    python -m benchmarks.complex_norms

Each figure is a best time over that of a plain step, in one interleaved run. Both must give the same norms.
"""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap

from benchmarks.index import ratio
from curvext import extend, extract
from curvext.extensions import BatchL2Grad

ROUNDS = 20


class FourierLayer(nn.Module):
    def __init__(self, width: int, modes: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(width, width, modes, dtype=torch.cfloat) / width)
        self.local = nn.Conv1d(width, width, 1)

    def forward(self, x: Tensor) -> Tensor:
        low = torch.fft.rfft(x)[..., : self.weight.shape[-1]]
        return F.gelu(torch.fft.irfft(torch.einsum("nim,iom->nom", low, self.weight), x.shape[-1]) + self.local(x))


def fourier_operator() -> tuple[nn.Module, Tensor]:
    layers = [FourierLayer(64, 16) for _ in range(4)]
    return nn.Sequential(nn.Conv1d(2, 64, 1), *layers, nn.Conv1d(64, 1, 1)), torch.randn(32, 2, 128)


def wave_function() -> tuple[nn.Module, Tensor]:
    first, second, last = (nn.Linear(*sizes, dtype=torch.cfloat) for sizes in ((64, 128), (128, 128), (128, 1)))
    return nn.Sequential(first, nn.Tanh(), second, nn.Tanh(), last), torch.randn(512, 64).sign().cfloat()


def loss_of(output: Tensor) -> Tensor:
    return output.abs().square().sum()


def compare(plain: nn.Module, x: Tensor) -> tuple[float, float]:
    model, weights = extend(copy.deepcopy(plain)), {name: p.detach() for name, p in plain.named_parameters()}

    def ours() -> Tensor:
        with extract(BatchL2Grad()):
            loss_of(model(x)).backward()
        return sum(p.batch_l2 for p in model.parameters())

    def theirs() -> Tensor:
        each = vmap(grad(lambda own, row: loss_of(functional_call(plain, own, row[None]))), (None, 0))(weights, x)
        parts = (torch.view_as_real(g) if g.is_complex() else g for g in each.values())
        return sum(torch.linalg.vector_norm(part.flatten(1), dim=1).square() for part in parts)

    torch.testing.assert_close(ours(), theirs(), rtol=1e-3, atol=0)
    return tuple(ratio(step, lambda: loss_of(plain(x)).backward(), ROUNDS)[0] for step in (ours, theirs))


def main() -> None:
    torch.manual_seed(0)
    for make in fourier_operator, wave_function:
        print("{:18} curvext {:.2f}  vmap {:.2f}".format(make.__name__, *compare(*make())), flush=True)


if __name__ == "__main__":
    main()
