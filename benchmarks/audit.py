"""An audit of whole runs of `PrivateTrainer`: a lower bound on ε, from how well their weights give a canary away.

    python -m benchmarks.audit [--runs 24]

A tiny GPT-2 with dropout is trained on all its records, many times without a canary and many times with it. The
attacker knows everything but the secret stream: the records, the first weights and the trainer's seed. It repeats both
runs without noise, and guesses the one that the released weights are nearer to. One attacker does so with the seed's
dropout masks, and one without dropout. Their errors bound ε from below, by Clopper and Pearson's intervals, with a
confidence of 95% over all of them.

The second line has the masks drawn from the trainer's seed, as a fault would have them. The audit must catch that.
"""

import argparse
import copy
import math
import tempfile
from contextlib import ExitStack, contextmanager, nullcontext
from unittest.mock import patch

import torch
import transformers
from scipy.stats import beta
from torch.nn.utils import parameters_to_vector

from curvext.integrations.transformers import PrivateTrainer

EPSILON, DELTA, STEPS, VOCABULARY, LENGTH = 1.0, 1e-5, 2, 32, 8


@contextmanager
def public_masks():
    with ExitStack() as stack:
        for module in ("_watcher", "_loader"):
            stack.enter_context(patch(f"curvext.privacy.{module}.drawing_from", lambda *_: nullcontext()))
        yield


def trained(start: torch.nn.Module, records: list, **privacy) -> tuple[torch.Tensor, float]:
    """Return the weights and the reported ε. Each step takes every record, and moves by a fixed multiple of the sum."""
    model = copy.deepcopy(start)
    with tempfile.TemporaryDirectory() as folder:
        options = {"optim": "sgd", "learning_rate": 0.01 * len(records), "lr_scheduler_type": "constant"}
        arguments = transformers.TrainingArguments(
            folder, len(records), max_steps=STEPS, save_strategy="no", use_cpu=True, disable_tqdm=True, **options
        )
        trainer = PrivateTrainer(model, arguments, train_dataset=records, max_norm=0.01, delta=DELTA, **privacy)
        trainer.remove_callback(transformers.PrinterCallback)
        spent = trainer.train().metrics["epsilon"]
    return parameters_to_vector(model.parameters()).detach(), spent


def lower_bound(errors: list[int], runs: int, level: float) -> float:
    """`errors` counts the wrong guesses without the canary and with it. `level` is the risk of each bound."""
    one, other = (1.0 if wrong == runs else beta.ppf(1 - level, wrong + 1, runs - wrong) for wrong in errors)
    return math.log(max(1, (1 - DELTA - one) / other, (1 - DELTA - other) / one))


def audit(runs: int, size: int, has_fault: bool) -> tuple[float, float, float]:
    """Return the reported ε, the lower bound, and the better attacker's share of right guesses."""
    torch.manual_seed(0)
    tokens = {"vocab_size": VOCABULARY, "n_positions": LENGTH, "bos_token_id": 0, "eos_token_id": 0}
    start = transformers.GPT2LMHeadModel(transformers.GPT2Config(**tokens, n_embd=16, n_layer=1, n_head=2))
    texts = torch.randint(VOCABULARY - 1, (size + 1, LENGTH))
    texts[0] = VOCABULARY - 1  # The canary alone has this token.
    records = [{"input_ids": text, "labels": text} for text in texts]
    worlds, steady = (records[1:], records), copy.deepcopy(start)
    for module in steady.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    with public_masks():
        attackers = [[trained(model, world, noise_multiplier=0)[0] for world in worlds] for model in (start, steady)]
    with public_masks() if has_fault else nullcontext():
        released = [[trained(start, world, epsilon=EPSILON) for _ in range(runs)] for world in worlds]
    errors = [
        [
            sum(bool((weights - expected[truth]).norm() > (weights - expected[1 - truth]).norm()) for weights, _ in own)
            for truth, own in enumerate(released)
        ]
        for expected in attackers
    ]
    bound = max(lower_bound(each, runs, 0.05 / 4) for each in errors)
    return released[0][0][1], bound, 1 - min(map(sum, errors)) / (2 * runs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=24, help="with the canary, and as many without")
    parser.add_argument("--records", type=int, default=1024)
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    for has_fault in (False, True):
        reported, bound, right = audit(options.runs, options.records, has_fault)
        masks = "public" if has_fault else "secret"
        print(
            f"{masks} masks: reported ε {reported:.2f}, lower bound {bound:.2f}, right guesses {right:.0%}", flush=True
        )
        if (bound > reported) != has_fault:
            raise SystemExit("The audit missed the fault." if has_fault else "The reported ε is too low.")


if __name__ == "__main__":
    main()
