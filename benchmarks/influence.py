"""Influence scores beside kronfluence, on pretrained distilgpt2: agreement, time and peak memory.

    pip install --no-deps kronfluence
    python -m benchmarks.influence

Both fit EKFAC of the empirical Fisher, with each bias joined to its weight, in float32 and on the same batches. They
are compared on the linear layers of the last blocks, since kronfluence skips embeddings, norms and tied weights. Then
curvext takes all parameters. Each run has a process of its own, and its memory counts from the loaded model on.
"""

import argparse
import random
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import psutil
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.isolation import Worker
from benchmarks.meters import HostMeter
from curvext.influence import scores
from curvext.kronecker import ekfac

MODEL = "distilbert/distilgpt2"
LAYERS = "attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj"
DAMPING = 1e-4  # On the mean over the texts.
PARTS = [
    "Yesterday|At dawn|In May|Last winter|Once|Then|On Monday|Years ago|Tonight|Later|At noon|Meanwhile",
    "the pilot|a nurse|my uncle|the mayor|two monks|a thief|our coach|the queen|some kids|a poet|the cook|her son",
    "sold|painted|lost|repaired|hid|found|carried|burned|bought|washed|weighed|borrowed",
    "a red boat|the map|six chairs|an old clock|the keys|a piano|fresh bread|his coat|a drum|the ladder|ten books",
    "in Rome.|near the lake.|at home.|by the gate.|on a train.|in the rain.|at school.|for fun.|in secret.|again.",
]

Texts = dict[str, Tensor]


class Outcome(NamedTuple):
    seconds: list[float]  # Of fitting and of scoring.
    peaks: list[int]
    scores: Tensor
    plain_scores: Tensor  # Without curvature, for the first batch.


def sentences(count: int, seed: int) -> Texts:
    draw, tokenizer = random.Random(seed), AutoTokenizer.from_pretrained(MODEL)
    tokenizer.pad_token = tokenizer.eos_token
    texts = [" ".join(draw.choice(part.split("|")) for part in PARTS) for _ in range(count)]
    return dict(tokenizer(texts, padding=True, return_tensors="pt"))


def labels_of(texts: Texts) -> Tensor:
    return F.pad(texts["input_ids"].masked_fill(texts["attention_mask"] == 0, -100)[:, 1:], (0, 1), value=-100)


def summed_loss(output: Any, labels: Tensor) -> Tensor:
    return F.cross_entropy(output.logits.flatten(0, 1), labels.flatten(), reduction="sum")


def rows(texts: Texts, size: int) -> list[Texts]:
    return [dict(zip(texts, parts)) for parts in zip(*(tensor.split(size) for tensor in texts.values()))]


def load() -> nn.Module:
    model = AutoModelForCausalLM.from_pretrained(MODEL, use_cache=False).eval()
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()  # Pages of a mapped file would count when they are first read.
    return model


def measured(fit: Callable[[], Any], score: Callable[[Any], Tensor], plain: Callable[[], Tensor]) -> Outcome:
    process, meter, seconds, peaks = psutil.Process(), HostMeter("cpu"), [], []
    meter.settle()  # One run gives both figures, so the allocator works as usual, and what it keeps counts.
    meter.peak_bytes(lambda: None)
    loaded = process.memory_info().rss

    def run(step: Callable[[], Any]) -> Any:
        rise, (held, start, result) = meter.peak_bytes(lambda: (process.memory_info().rss, time.perf_counter(), step()))
        seconds.append(time.perf_counter() - start)
        peaks.append(held - loaded + rise)
        return result

    return Outcome(seconds, peaks, run(partial(score, run(fit))), plain())


def by_curvext(train: Texts, queries: Texts, layers: list[str] | None, size: int) -> Outcome:
    model = load().requires_grad_(layers is None)
    for name in layers or ():
        model.get_submodule(name).requires_grad_()
    batches, asked = ([(batch, labels_of(batch)) for batch in rows(texts, size)] for texts in (train, queries))
    count, score = len(train["input_ids"]), partial(scores, model, summed_loss, queries=asked, reduction="sum")
    options = {"empirical": True, "mask": "attention_mask", "join_bias": True, "reduction": "sum"}
    return measured(
        lambda: ekfac(model, summed_loss, batches, **options),
        lambda blocks: count * score(batches, curvature=blocks, damping=count * DAMPING),
        lambda: score(batches[:1]),
    )


def by_kronfluence(train: Texts, queries: Texts, layers: list[str], size: int) -> Outcome:
    from kronfluence import Analyzer, FactorArguments, ScoreArguments, Task, prepare_model

    class Modelling(Task):
        def compute_train_loss(self, batch: Texts, model: nn.Module, sample: bool = False) -> Tensor:
            return summed_loss(model(**batch), labels_of(batch))

        def compute_measurement(self, batch: Texts, model: nn.Module) -> Tensor:
            return self.compute_train_loss(batch, model)

        def get_influence_tracked_modules(self) -> list[str]:
            return layers

        def get_attention_mask(self, batch: Texts) -> Tensor:
            return batch["attention_mask"]

    model, task = load(), Modelling()
    for name in layers:  # It does not know GPT-2's Conv1D.
        layer = model.get_submodule(name)
        linear = nn.Linear(*layer.weight.shape)
        linear.load_state_dict({"weight": layer.weight.T, "bias": layer.bias})
        model.set_submodule(name, linear)
    samples, asked = ([dict(zip(texts, row)) for row in zip(*texts.values())] for texts in (train, queries))
    with tempfile.TemporaryDirectory() as folder:
        analyzer = Analyzer("run", prepare_model(model, task), task, cpu=True, disable_tqdm=True, output_dir=folder)

        def fit(strategy: str) -> str:
            options = FactorArguments(strategy, use_empirical_fisher=True, eigendecomposition_dtype=torch.float32)
            analyzer.fit_all_factors(strategy, samples, size, factor_args=options)
            return strategy

        def score(strategy: str, samples: list[Texts] = samples) -> Tensor:
            options = ScoreArguments(damping_factor=DAMPING)
            analyzer.compute_pairwise_scores(strategy, strategy, asked, samples, size, size, score_args=options)
            return analyzer.load_pairwise_scores(strategy)["all_modules"]

        return measured(partial(fit, "ekfac"), score, lambda: score(fit("identity"), samples[:size]))


def run_alone(label: str, library: Callable[..., Outcome], train: Texts, *arguments: Any) -> Outcome:
    with Worker(train) as worker:
        outcome = worker.call(library, *arguments)
    cells = [f"{seconds:.1f} s" for seconds in outcome.seconds] + [f"{peak / 1e9:.2f} GB" for peak in outcome.peaks]
    print(f"| {label} | {' | '.join(cells)} |", flush=True)
    return outcome


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.influence", description=__doc__.partition("\n")[0])
    parser.add_argument("--texts", type=int, default=512, help="default: %(default)s")
    parser.add_argument("--queries", type=int, default=8, help="default: %(default)s")
    parser.add_argument("--batch-size", type=int, default=32, help="default: %(default)s")
    parser.add_argument("--blocks", type=int, choices=range(1, 7), default=1, help="to compare on (default: 1)")
    parser.add_argument("--only", choices=["comparison", "all-parameters"], help="default: both")
    options = parser.parse_args()
    train, queries, size = sentences(options.texts, 0), sentences(options.queries, 1), options.batch_size
    layers = [f"transformer.h.{block}.{name}" for block in range(6 - options.blocks, 6) for name in LAYERS]

    print(f"{options.texts} texts of up to {train['input_ids'].shape[1]} tokens, {options.queries} queries\n")
    print("| | Fitting | Scoring | Peak memory, fitting | Peak memory, scoring |\n|---|--:|--:|--:|--:|")
    if options.only != "all-parameters":
        theirs = run_alone(f"kronfluence, {len(layers)} layers", by_kronfluence, train, queries, layers, size)
        ours = run_alone(f"curvext, {len(layers)} layers", by_curvext, train, queries, layers, size)
    if options.only != "comparison":
        run_alone("curvext, all parameters", by_curvext, train, queries, None, size)
    if options.only != "all-parameters":
        print("\n| Curvature | Difference of the scores, relative to their norm |\n|---|--:|")
        for label, a, b in ("none", ours.plain_scores, theirs.plain_scores), ("EKFAC", ours.scores, theirs.scores):
            print(f"| {label} | {(a - b).norm() / b.norm():.1e} |")


if __name__ == "__main__":
    main()
