"""A packed step of `PrivateTrainer` against one of `Trainer`, on the model of the `lora` workload.

    python -m benchmarks.packing

Both take the same eight texts in one row. They take turns, and each one's best step counts. The last line has the
private trainer pad the texts instead.
"""

import copy
import tempfile
import time
from functools import partial

import torch
import transformers

from benchmarks.workloads import WORKLOADS
from curvext.integrations.transformers import PrivateTrainer

LENGTHS, STEPS, ROUNDS = (64, 192, 96, 160, 128, 80, 176, 128), 5, 3


class Clock(transformers.TrainerCallback):
    """Times from the end of one step to that of the next, which includes collating."""

    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_step_end(self, *args, **kwargs) -> None:
        self.ends.append(time.perf_counter())


def best_step(make, model: torch.nn.Module, texts: list[dict]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        options = {"max_steps": STEPS, "save_strategy": "no", "use_cpu": True, "disable_tqdm": True}
        arguments = transformers.TrainingArguments(folder, len(texts), **options)
        trainer = make(copy.deepcopy(model), arguments, train_dataset=texts, callbacks=[clock := Clock()])
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return min(end - start for start, end in zip(clock.ends, clock.ends[1:]))


def main() -> None:
    (model,) = WORKLOADS["lora"].make_model().children()
    rows = [torch.randint(2, model.config.vocab_size, (length,)).tolist() for length in LENGTHS]
    texts, packs = [{"input_ids": row, "labels": row} for row in rows], transformers.DataCollatorWithFlattening()
    private = partial(PrivateTrainer, max_norm=1.0, noise_multiplier=1.0, accountant="rdp")
    trainers = {
        "plain, packed": partial(transformers.Trainer, data_collator=packs),
        "private, packed": partial(private, data_collator=packs),
        "private, padded": private,
    }
    rounds = [[best_step(make, model, texts) for make in trainers.values()] for _ in range(ROUNDS)]
    best = [min(column) for column in zip(*rounds)]
    for name, seconds in zip(trainers, best):
        print(f"{name:16} {1000 * seconds:6.0f} ms  {seconds / best[0]:.2f}")


if __name__ == "__main__":
    main()
