"""What a problem is, and short ways to write one."""

from collections.abc import Callable
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import torch
from torch import nn

from test.devices import DrawsFromTheCpu, moved

N = 4
PROBLEMS = {}


@dataclass
class Problem:
    """A model, a batch and a loss.

    Attributes:
        criterion: Called with the output and the target. A module is extended along with the model.
        run: Replaces that call. It takes the problem, and returns the list of predictions and the loss.
        loss_of_predictions: The loss as a function of them, needed if some are computed from others.
        owners: The sample of each row of the predictions, unless they are sample-major.
        by_rule: Whether a `SlowPathWarning` is a failure.
        twice_differentiable: Whether torch has the model's second derivative.
        draws: Whether the last forward pass drew random numbers.
    """

    model: nn.Module
    inputs: tuple | dict
    criterion: Callable | None = None
    target: object = None
    run: Callable | None = None
    loss_of_predictions: Callable | None = None
    n: int = N
    batch_dim: int = 0
    owners: torch.Tensor | None = None
    by_rule: bool = True
    twice_differentiable: bool = True
    tolerance: float = 1e-8
    draws: bool = False

    @property
    def parameters(self):
        return {name: p for name, p in self.model.named_parameters() if p.requires_grad}

    def mask_of(self, name):
        """Return the padding mask that holds for a parameter. Of a decoder, only what reads the encoder has one."""
        is_decoding = name.startswith("decoder") and not name.endswith(
            ("EncDecAttention.k.weight", "EncDecAttention.v.weight")
        )
        return self.inputs.get("attention_mask") if isinstance(self.inputs, dict) and not is_decoding else None

    def move(self, device, float32):
        def convert(tensor):
            return (tensor.float() if float32 and tensor.is_floating_point() else tensor).to(device)

        vars(self).update(moved(vars(self), convert))
        self.tolerance = max(self.tolerance, 1e-4) if float32 else self.tolerance

    def forward(self):
        """Return the predictions and the loss, with the same dropout masks every time and on any device."""
        is_moved = not next(self.model.parameters()).is_cpu
        with torch.random.fork_rng(devices=[]), DrawsFromTheCpu() if is_moved and self.draws else nullcontext():
            state = torch.default_generator.manual_seed(1).get_state()
            found = (self.run or Problem._score)(self)
            self.draws = not torch.equal(state, torch.get_rng_state())
        return found

    def _score(self):
        output = self.model(*self.inputs)
        return [output], self.criterion(output, self.target)


class Net(nn.Module):
    """Named layers and parameters, with `body(self, *inputs)` as the forward pass."""

    def __init__(self, body, **parts):
        super().__init__()
        self.body = body
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs, **options):
        return self.body(self, *inputs, **options)


class InputFirst(nn.Module):
    """A linear layer whose weight is stored `[in, out]`."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight = parameter(inputs, outputs)

    def forward(self, x):
        return x @ self.weight


@contextmanager
def seeded_float64(seed):
    previous = torch.get_default_dtype()
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        torch.set_default_dtype(torch.float64)
        try:
            yield
        finally:
            torch.set_default_dtype(previous)


def build(make, seed=0):
    """Call a problem's function. Equal seeds give equal problems, which are on the CPU."""
    with seeded_float64(seed), torch.device("cpu"):
        built = make()
        with torch.no_grad():
            for p in built.model.parameters():
                p.add_(0.2 * torch.randn_like(p))  # Norms start at ones and zeros, which hide mistakes.
    return built


def problem(make):
    """Add a function that returns a `Problem` to the suite."""
    assert make.__name__ not in PROBLEMS
    PROBLEMS[make.__name__] = make
    return make


def has_second_derivative(function, *shapes):
    """For operations that have one only in some releases of torch."""
    inputs = [torch.full(shape, 0.1 * i, device="cpu", requires_grad=True) for i, shape in enumerate(shapes)]
    slopes = torch.autograd.grad(function(*inputs).square().sum(), inputs, create_graph=True)
    try:
        torch.autograd.grad(sum(slope.sum() for slope in slopes), inputs)
    except RuntimeError:
        return False
    return True


def parameter(*shape):
    return nn.Parameter(0.5 * torch.randn(shape))


def mlp(outputs=3):
    return nn.Sequential(nn.Linear(5, 4), nn.Tanh(), nn.Linear(4, outputs))


def labels(*shape):
    return torch.randint(3, shape or (N,))


def classify(model, *inputs, n=N, **options):
    """Score a model with three logits per sample by cross-entropy."""
    return Problem(model, inputs, nn.CrossEntropyLoss(), labels(n), n=n, **options)


def regress(model, *inputs, criterion=None, **options):
    with torch.no_grad():
        target = torch.randn_like(model(*inputs))
    return Problem(model, inputs, criterion or nn.MSELoss(), target, **options)


def chain(*layers, x, **options):
    """Classify with the layers and a linear head."""
    with torch.no_grad():
        width = nn.Sequential(*layers)(x)[0].numel()
    return classify(nn.Sequential(*layers, nn.Flatten(), nn.Linear(width, 3)), x, n=len(x), **options)


def headed(body, *inputs, parts, **options):
    """Classify with a `Net` and a linear head."""
    trunk = Net(body, **parts)
    with torch.no_grad():
        width = trunk(*inputs)[0].numel()
    model = Net(lambda m, *x: m.head(m.trunk(*x).flatten(1).tanh()), trunk=trunk, head=nn.Linear(width, 3))
    return classify(model, *inputs, **options)
