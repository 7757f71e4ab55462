"""Small training problems for the optimizers' benchmarks. Each is a model that draws its own batches."""

import math
from functools import cache

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn


class Task(nn.Module):
    def loss(self) -> Tensor:
        """Return the loss of a new batch."""
        raise NotImplementedError

    def error(self) -> float:
        """Return what the run is judged by."""
        raise NotImplementedError


def tanh_net(*widths: int) -> nn.Sequential:
    layers = [layer for pair in zip(widths, widths[1:]) for layer in (nn.Linear(*pair), nn.Tanh())]
    return nn.Sequential(*layers[:-1])


@cache
def digits() -> tuple[Tensor, Tensor]:
    data = load_digits()
    return torch.tensor(data.data / 16, dtype=torch.float32), torch.tensor(data.target)


class Autoencoder(Task):
    """scikit-learn's digits through six tanh layers and a code of 8 numbers. The error is the mean squared one."""

    def __init__(self) -> None:
        super().__init__()
        self.net, self.images = tanh_net(64, 64, 32, 8, 32, 64, 64), digits()[0]

    def forward(self, x: Tensor) -> Tensor:
        return self.net(x)

    def loss(self) -> Tensor:
        x = self.images[torch.randint(len(self.images), (256,))]
        return F.mse_loss(self(x), x)

    def error(self) -> float:
        return F.mse_loss(self(self.images), self.images).item()


class Classifier(Task):
    """Two convolutions on the same digits. The error is the cross-entropy of all of them."""

    def __init__(self) -> None:
        super().__init__()
        convolutions = nn.Conv2d(1, 8, 3), nn.ReLU(), nn.Conv2d(8, 16, 3, stride=2), nn.ReLU()
        self.net, (self.images, self.labels) = nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(64, 10)), digits()

    def forward(self, x: Tensor) -> Tensor:
        return self.net(x.view(-1, 1, 8, 8))

    def loss(self) -> Tensor:
        rows = torch.randint(len(self.images), (128,))
        return F.cross_entropy(self(self.images[rows]), self.labels[rows])

    def error(self) -> float:
        return F.cross_entropy(self(self.images), self.labels).item()


class Sorter(Task):
    """A transformer of two layers sorts 8 of 16 tokens. The error is the cross-entropy of 256 unseen sequences."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(16, 32), nn.Parameter(torch.randn(8, 32))
        layers = (nn.TransformerEncoderLayer(32, 2, 64, 0.0, batch_first=True, norm_first=True) for _ in range(2))
        self.net = nn.Sequential(*layers, nn.LayerNorm(32), nn.Linear(32, 16))
        self.unseen = torch.randint(16, (256, 8))

    def forward(self, ids: Tensor) -> Tensor:
        return self.net(self.tokens(ids) + self.positions)

    def loss(self, ids: Tensor | None = None) -> Tensor:
        ids = torch.randint(16, (32, 8)) if ids is None else ids
        return F.cross_entropy(self(ids).flatten(0, 1), ids.sort().values.flatten())

    def error(self) -> float:
        return self.loss(self.unseen).item()


class Poisson(Task):
    """−Δu = 2π² sin πx sin πy on the unit square, with u = 0 on its boundary. The error is relative, on a grid.

    The net is multiplied by a function that vanishes on the boundary.
    """

    def __init__(self, width: int = 32, points: int = 96) -> None:
        super().__init__()
        self.net, self.points = tanh_net(2, width, width, 1), points

    def forward(self, x: Tensor) -> Tensor:
        return 16 * (x * (1 - x)).prod(1) * self.net(2 * x - 1)[:, 0]

    def residuals(self) -> list[Tensor]:
        x = torch.rand(self.points, 2, requires_grad=True)
        (slope,) = torch.autograd.grad(self(x).sum(), x, create_graph=True)
        laplacian = sum(torch.autograd.grad(slope[:, i].sum(), x, create_graph=True)[0][:, i] for i in range(2))
        return [laplacian + 2 * torch.pi**2 * self.exact(x.detach())]

    def loss(self) -> Tensor:
        return sum(residual.square().mean() for residual in self.residuals())

    def error(self) -> float:
        grid = torch.cartesian_prod(*[torch.linspace(0, 1, 41)] * 2)
        return ((self(grid) - self.exact(grid)).norm() / self.exact(grid).norm()).item()

    @staticmethod
    def exact(x: Tensor) -> Tensor:
        return torch.sin(torch.pi * x).prod(1)


class PenalizedPoisson(Poisson):
    """The same with a plain net. Its values at a third as many points of the boundary are further residuals."""

    def __init__(self, width: int = 48, points: int = 96) -> None:
        super().__init__(width, points)

    def forward(self, x: Tensor) -> Tensor:
        return self.net(x)[:, 0]

    def residuals(self) -> list[Tensor]:
        along, side, axis = torch.rand(3, self.points // 3, 1)
        edge = torch.cat([along, side.round()], 1)
        return [*super().residuals(), self(torch.where(axis < 0.5, edge, edge.flip(1)))]


class Ising(Task):
    """A ring of 10 spins at the critical field, H = −Σ ZᵢZᵢ₊₁ − Σ Xᵢ. The error is that of the energy, relative.

    log ψ is a restricted Boltzmann machine. The states are few enough to be drawn from |ψ|² directly.
    """

    SPINS = 10

    def __init__(self, width: int = 40, points: int = 128) -> None:
        super().__init__()
        self.hidden, self.points = nn.Linear(self.SPINS, width), points
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=0.05)
        numbers, bits = torch.arange(2**self.SPINS)[:, None], 2 ** torch.arange(self.SPINS)
        self.states, self.flipped = torch.where(numbers & bits > 0, 1.0, -1.0), numbers ^ bits
        self.bonds = (self.states * self.states.roll(1, 1)).sum(1)

    def forward(self, spins: Tensor) -> Tensor:
        return self.hidden(spins).cosh().log().sum(1)

    def local_energies(self, log_psi: Tensor) -> Tensor:
        return -self.bonds - (log_psi[self.flipped] - log_psi[:, None]).exp().sum(1)

    def draw(self) -> tuple[Tensor, Tensor]:
        """Return log ψ and the local energy of new samples."""
        with torch.no_grad():
            log_psi = self(self.states)
        rows = torch.multinomial((2 * log_psi).softmax(0), self.points, replacement=True)
        return self(self.states[rows]), self.local_energies(log_psi)[rows]

    def loss(self) -> Tensor:
        log_psi, energies = self.draw()
        return 2 * ((energies - energies.mean()) * log_psi).mean()

    def error(self) -> float:
        log_psi, exact = self(self.states).double(), -2 / math.sin(math.pi / (2 * self.SPINS))
        return 1 - ((2 * log_psi).softmax(0) @ self.local_energies(log_psi)).item() / exact
