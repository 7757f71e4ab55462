"""Do influence scores predict retraining? The linear datamodeling score on scikit-learn's digits.

    python -m benchmarks.datamodeling

Networks are trained from scratch on random halves of the training set. For each query, the sum of its scores over a
half predicts how well that half's networks do on it. The figure is the rank correlation of prediction and outcome over
the halves, averaged over the queries. A damping that is given as a number was chosen on other queries than those that
are reported. Where only each query's best samples have a score, the others count as zero.
"""

import argparse
import tempfile
from collections.abc import Callable

import torch
import torch.nn.functional as F
from scipy.stats import spearmanr
from sklearn.datasets import load_digits
from torch import Tensor, nn
from tqdm.auto import tqdm

from curvext.influence import Index, scores
from curvext.kronecker import ekfac

TRAINING, STEPS, DIM, BEST = 1200, 200, 256, 50
DAMPINGS = [10.0**exponent for exponent in range(-5, 1)]  # On the mean over the training set.


def trained(x: Tensor, y: Tensor) -> nn.Module:
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-2, weight_decay=1e-3, fused=True)
    for _ in range(STEPS):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    return model


@torch.no_grad()
def margins(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    """The log-odds of the right class, which rise as the loss falls."""
    logits = model(x)
    return logits.gather(1, y[:, None])[:, 0] - logits.scatter(1, y[:, None], -torch.inf).logsumexp(1)


def correlations(predicted: Tensor, outcomes: Tensor) -> Tensor:
    """From `[queries, halves]` to `[queries]`."""
    return torch.tensor([spearmanr(*pair).statistic for pair in zip(predicted, outcomes)])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.datamodeling", description=__doc__.partition("\n")[0])
    parser.add_argument("--halves", type=int, default=100, help="default: %(default)s")
    parser.add_argument("--repeats", type=int, default=3, help="networks for each half (default: %(default)s)")
    options = parser.parse_args()
    torch.manual_seed(0)
    digits = load_digits()
    x, y = torch.tensor(digits.data / 16, dtype=torch.float32), torch.tensor(digits.target)
    train, queries = ((x[rows], y[rows]) for rows in torch.randperm(len(y)).tensor_split([TRAINING]))
    model, halves = trained(*train), torch.rand(options.halves, TRAINING).argsort(1) < TRAINING // 2
    outcomes = torch.stack(
        [
            sum(margins(trained(train[0][half], train[1][half]), *queries) for _ in range(options.repeats))
            for half in tqdm(halves, "Retraining", leave=False)
        ],
        1,
    )

    def report(label: str, score: Callable[[float], Tensor], dampings: list) -> None:
        found = {each: correlations(score(each).float() @ halves.T.float(), outcomes) for each in dampings}
        best = max(found, key=lambda damping: found[damping][::2].mean())
        held_out = found[best][1::2]
        print(f"| {label} | {best or ''} | {held_out.mean():.3f} ± {held_out.std() / len(held_out) ** 0.5:.3f} |")

    def through(curvature: dict | None) -> Callable[[float], Tensor]:
        return lambda damping: scores(model, F.cross_entropy, [train], [queries], curvature=curvature, damping=damping)

    def searched(k: int, **options: object) -> Callable[[float], Tensor]:
        def score(damping: float) -> Tensor:
            values, ids = index.search([queries], k, damping=damping, **options)
            return torch.zeros(len(ids), TRAINING).scatter(1, ids, values)

        return score

    def best_of(score: Callable[[float], Tensor]) -> Callable[[float], Tensor]:
        return lambda damping: (found := score(damping)) * (found >= found.topk(BEST).values[:, -1:])

    joined = ekfac(model, F.cross_entropy, [train], join_bias=True)
    rerank = {"rerank": joined, "fetch": lambda ids: [(train[0][ids], train[1][ids])]}
    print(f"{len(queries[1]) // 2} queries, {options.halves} halves\n")
    print("| Scores | Damping | Linear datamodeling score |\n|---|--:|--:|")
    report("inner products", through(None), [0])
    report("EKFAC", through(ekfac(model, F.cross_entropy, [train])), DAMPINGS)
    report("EKFAC, biases joined", through(joined), DAMPINGS)
    report("the same", through(joined), ["auto"])
    report(f"the same, the best {BEST} only", best_of(through(joined)), ["auto"])
    with tempfile.TemporaryDirectory() as folder:
        index = Index.create(folder, model, F.cross_entropy, DIM)
        index.add([train])
        report("index, `curvature=False`", searched(TRAINING, curvature=False), [0])
        report("index", searched(TRAINING), DAMPINGS)
        report("the same", searched(TRAINING), ["auto"])
        report(f"the same, the best {BEST} only", searched(BEST), ["auto"])
        report(f"index, the best {BEST} of {5 * BEST} reranked", searched(BEST, **rerank), ["auto"])


if __name__ == "__main__":
    main()
