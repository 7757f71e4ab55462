"""Time of a private step on batches that never repeat a shape, as a multiple of a plain step on the same batches.

    python -m benchmarks.shapes

Real text has a new length in each batch, Poisson sampling a new size, and packing new boundaries. Opacus cannot tell
packed texts apart, so it gets them padded. The contenders take turns on each batch, and a figure is the median ratio.
"""

import argparse
import time
from collections.abc import Callable
from contextlib import nullcontext
from statistics import median
from typing import NamedTuple

import torch
import torch.nn.functional as F
from opacus import GradSampleModule
from opacus.grad_sample import GradSampleModuleFastGradientClipping
from opacus.optimizers import DPOptimizer, DPOptimizerFastGradientClipping
from opacus.utils.fast_gradient_clipping_utils import DPTensorFastGradientClipping
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

import curvext
from benchmarks.agreement import MAX_NORM, NOISE_MULTIPLIER
from benchmarks.table import markdown
from benchmarks.workloads import WORKLOADS
from curvext.privacy import PrivacyEngine

KINDS = ("fixed", "padded", "packed")
SIZES = {"deep_lora": (6, 32), "lora": (8, 128)}  # The mean number of texts in a batch, and the most tokens in one.
IGNORED, WARM_UP = -100, 3


class Batch(NamedTuple):
    inputs: dict[str, Tensor]
    targets: Tensor  # The next token at each position.
    owners: Tensor  # The text that each position belongs to.
    lengths: Tensor

    def losses(self, model: nn.Module) -> Tensor:
        """`[N]`: each text's mean over its own tokens."""
        terms = F.cross_entropy(model(**self.inputs).logits.flatten(0, 1), self.targets.flatten(), reduction="none")
        return terms.new_zeros(len(self.lengths)).index_add(0, self.owners.flatten(), terms) / (self.lengths - 1)


def draw(workload: str, kind: str) -> list[Tensor]:
    count, longest = SIZES[workload]
    lengths = [longest] * count
    if kind != "fixed":
        lengths = torch.randint(longest // 4, longest + 1, (count + int(torch.randint(-2, 3, ())),)).tolist()
    return [torch.randint(WORKLOADS[workload].vocabulary, (length,)) for length in lengths]


def padded(texts: list[Tensor]) -> Batch:
    ids, lengths = pad_sequence(texts, batch_first=True), torch.tensor([len(text) for text in texts])
    targets = pad_sequence([_next_tokens(text) for text in texts], batch_first=True, padding_value=IGNORED)
    inputs = {"input_ids": ids, "attention_mask": (torch.arange(ids.shape[1]) < lengths[:, None]).long()}
    return Batch(inputs, targets, torch.arange(len(ids))[:, None].expand_as(ids), lengths)


def packed(texts: list[Tensor]) -> Batch:
    lengths = torch.tensor([len(text) for text in texts])
    positions = torch.cat([torch.arange(len(text)) for text in texts])
    inputs = {"input_ids": torch.cat(texts)[None], "position_ids": positions[None]}
    targets = torch.cat([_next_tokens(text) for text in texts])
    return Batch(inputs, targets[None], torch.repeat_interleave(lengths)[None], lengths)


def _next_tokens(text: Tensor) -> Tensor:
    return F.pad(text[1:], (0, 1), value=IGNORED)


def prepare(contender: str, model: nn.Module, batch_size: int) -> Callable[[Batch], None]:
    """Return a whole training step."""
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=1e-4)
    noise = {"noise_multiplier": NOISE_MULTIPLIER}
    options = {"max_grad_norm": MAX_NORM, "expected_batch_size": batch_size, **noise}
    if contender == "curvext":
        engine = PrivacyEngine(model, optimizer, max_norm=MAX_NORM, batch_size=batch_size, dataset_size=10**5, **noise)
    elif contender == "Opacus hooks":
        model, optimizer = GradSampleModule(model), DPOptimizer(optimizer, **options)
    elif contender == "Opacus ghost":
        model = GradSampleModuleFastGradientClipping(model, max_grad_norm=MAX_NORM)
        optimizer = DPOptimizerFastGradientClipping(optimizer, **options)

    def step(batch: Batch) -> None:
        optimizer.zero_grad(set_to_none=True)
        if contender == "curvext":
            with curvext.samples(batch.inputs, batch.owners) if "position_ids" in batch.inputs else nullcontext():
                losses = batch.losses(model)
            engine.backward(losses)
        elif contender == "Opacus ghost":
            DPTensorFastGradientClipping(model, optimizer, batch.losses(model)).backward()
        else:
            batch.losses(model).mean().backward()
        optimizer.step()

    return step


def ratios(workload: str, kind: str, contenders: list[str], steps: int) -> list[float]:
    """Return each contender's median ratio. All must give the gradient that the first one gives."""
    models = {name: WORKLOADS[workload].build().model.inner for name in ["plain", *contenders]}
    trainers = {name: prepare(name, model, SIZES[workload][0]) for name, model in models.items()}
    seconds = {name: [] for name in models}
    for _ in range(WARM_UP + steps):
        texts = draw(workload, kind)
        for name, step in trainers.items():
            batch = packed(texts) if kind == "packed" and not name.startswith("Opacus") else padded(texts)
            start = time.perf_counter()
            step(batch)
            seconds[name].append(time.perf_counter() - start)
        first, *others = (_gradient(models[name]) for name in contenders)
        for name, gradient in zip(contenders[1:], others):
            if not (gradient - first).norm() <= 0.01 * first.norm():
                raise SystemExit(f"{name} and {contenders[0]} disagree on {kind} batches of {workload}.")
    plain = seconds["plain"][WARM_UP:]
    return [median(own / base for own, base in zip(seconds[name][WARM_UP:], plain)) for name in contenders]


def _gradient(model: nn.Module) -> Tensor:
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workload", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--batches", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--steps", type=int, default=25)
    arguments, contenders = parser.parse_args(), ["curvext", "Opacus hooks", "Opacus ghost"]
    lines = [
        [workload, kind, *(f"{ratio:.2f}×" for ratio in ratios(workload, kind, contenders, arguments.steps))]
        for workload in arguments.workload
        for kind in arguments.batches
    ]
    print(markdown(["Workload", "Batches", *contenders], lines))


if __name__ == "__main__":
    main()
