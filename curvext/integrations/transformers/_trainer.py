"""A Hugging Face `Trainer` that trains with differential privacy."""

import json
import math
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import DataCollatorWithFlattening, Trainer, TrainerCallback
from transformers.trainer_utils import RemoveColumnsCollator, TrainOutput, get_last_checkpoint

from curvext._engine import Group, UnsupportedError, positive_integer
from curvext.integrations.transformers._losses import OwnLoss
from curvext.integrations.transformers._people import People
from curvext.integrations.transformers._pieces import Pieces
from curvext.integrations.transformers._rows import ItemRows, one_item, require_unpacked
from curvext.privacy import PrivacyEngine, poisson_loader
from curvext.privacy._randomness import fresh_secret, require_generator, require_no_seed, stream, torch_generator

_STATE_FILE = "privacy.json"
_STEPS_TO_LOOK_AGAIN = {8**power for power in range(1, 10)}


class PrivateTrainer(Trainer):
    """A `Trainer` whose steps are those of a `PrivacyEngine`.

    A sample is an item of `train_dataset`. Each step draws its samples by Poisson sampling. Their expected number is
    the trainer's total batch size, and they are run in pieces of `per_device_train_batch_size`. A sample's loss is the
    one that the model gives for it alone, unless you override `sample_losses`. Logs hold `epsilon` and `delta`.

    It can stand before another trainer, as in `class Private(PrivateTrainer, Seq2SeqTrainer)`.

    Args:
        *args: As for `Trainer`.
        max_norm: The most that one sample adds to a step's sum. `max_grad_norm` has no effect.
        noise_multiplier: Give this, or else `epsilon` and `delta`.
        epsilon: The budget of the whole run, from which the noise is found.
        delta: With a `noise_multiplier`, it defaults to 1e-5 or a tenth of 1 / len(train_dataset), whichever is less.
        clipping: As for `PrivacyEngine`.
        accountant: As for `PrivacyEngine`.
        generator: Makes noise and batches repeatable, so its seed must stay secret. The trainer's `seed` does not.
        log_loss: Log the training loss too, which is not private.
        packing: Pack the items of a piece into one row. A number is the most positions in a row, but no item is cut.
            A `DataCollatorWithFlattening` turns it on too.
        user_column: All items with the same value in this column are one sample, whose loss is the mean of theirs.
            The batch size then counts people.
        **kwargs: As for `Trainer`.

    Attributes:
        engine: The `PrivacyEngine`, once training has begun.
    """

    _joins_items = True  # False runs each item alone, without an experiment.

    def __init__(
        self,
        *args: Any,
        max_norm: float,
        noise_multiplier: float | None = None,
        epsilon: float | None = None,
        delta: float | None = None,
        clipping: Literal["flat", "per_layer", "automatic"] = "flat",
        accountant: Literal["pld", "rdp"] = "pld",
        generator: torch.Generator | None = None,
        log_loss: bool = False,
        packing: bool | int = False,
        user_column: str | None = None,
        **kwargs: Any,
    ) -> None:
        if (noise_multiplier is None) == (epsilon is None) or (epsilon is not None and delta is None):
            raise ValueError("Give either noise_multiplier, or else epsilon and delta.")
        require_generator(generator)
        self.engine: PrivacyEngine | None = None
        self._privacy: dict[str, Any] = {
            "max_norm": max_norm,
            "noise_multiplier": noise_multiplier,
            "epsilon": epsilon,
            "clipping": clipping,
            "accountant": accountant,
        }
        self._given_delta, self._generator, self._logs_loss = delta, generator, log_loss
        self._packing = packing if isinstance(packing, bool) else positive_integer("packing", packing)
        self._user_column = user_column
        self._spent: Mapping[str, Any] | None = None
        super().__init__(*args, **kwargs)
        self._require_private_settings()
        self._own_loss = OwnLoss(self._on_device, self.args.label_smoothing_factor)
        self.callback_handler.callbacks.insert(0, _OnTrainBegin(self._make_engine))

    def sample_losses(self, model: nn.Module, batch: Mapping[str, Any]) -> Tensor:
        """Return one loss for each item of the batch, `[N]`. Override it for an objective of your own.

        The collator sees each item alone, and the trainer joins the results: it pads labels with -100, token ids with
        the model's pad token and all else with zeros. If that changes what an item gives, it gets a batch of its own.

        Args:
            model: The model, to be called on the batch.
            batch: Its inputs, with the items' rows in order. `batch.sums(terms)` adds up `[rows, positions]` terms to
                `[N]`, also where an item has several rows or a packed row has several items.
        """
        return self._own_loss(model, ItemRows.of(batch))

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> TrainOutput:
        """As for `Trainer`. The privacy spent goes on from the checkpoint, or else from this trainer's last run."""
        self._require_private_settings()
        self._spent = self.engine.state_dict() if self.engine else None
        checkpoint = resume_from_checkpoint
        if folder := get_last_checkpoint(self.args.output_dir) if checkpoint is True else checkpoint:
            if not (file := Path(folder, _STATE_FILE)).is_file():
                raise ValueError(
                    f"{folder} has no {_STATE_FILE}, so the privacy that it has spent is unknown. Resume from a "
                    "checkpoint of a PrivateTrainer, or load weights that were trained on public data into the model."
                )
            self._spent = json.loads(file.read_text())
        output = super().train(checkpoint, *args, **kwargs)
        return output if self._logs_loss else output._replace(training_loss=math.nan)

    def get_train_dataloader(self) -> DataLoader:
        """Each step's last accumulation slot holds its pieces, and the others none. Skipping slots changes nothing."""
        if self.train_dataset is None:
            raise ValueError("Training needs a train_dataset.")
        require_no_seed(self.data_collator)
        self._samples = People(self.train_dataset, self._user_column) if self._user_column else self.train_dataset
        generator = self._generator
        if generator is not None:  # A resumed run must not draw the first batches again.
            source = stream(fresh_secret(generator), "batches", json.dumps(self._spent))
            generator = torch_generator(source, torch.device("cpu"))
        options = {"piece_size": self.args.per_device_train_batch_size, "generator": generator, "group": self._group}
        batch_size, slots = self._batch_size, self.args.gradient_accumulation_steps
        draws = iter(poisson_loader(self._samples, batch_size, steps=sys.maxsize, collate_fn=list, **options))
        return DataLoader(
            range(math.ceil(len(self._samples) / batch_size) * slots),  # type: ignore[arg-type]
            collate_fn=lambda slot: {"pieces": next(draws) if (slot[0] + 1) % slots == 0 else ()},
        )

    def num_examples(self, dataloader: DataLoader) -> int:
        is_training = isinstance(getattr(dataloader, "dataset", None), range)
        return len(self._samples) if is_training else super().num_examples(dataloader)

    def training_step(self, model: nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Tensor:
        """Give the pieces to the engine. They bypass the wrapper, whose ranks would all have to run equally many."""
        assert self.engine is not None
        model.train()
        if callable(getattr(self.optimizer, "train", None)):
            self.optimizer.train()
        if inputs["pieces"] and self.state.global_step in _STEPS_TO_LOOK_AGAIN:
            self._pieces.joints.forget_what_held()
        losses = [found for piece in inputs["pieces"] for found in self._run(piece)]
        if self._logs_loss and losses:
            return torch.cat(losses).mean().to(self.args.device)
        return torch.zeros((), device=self.args.device)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        for key in ["grad_norm"] if self._logs_loss else ["grad_norm", "loss", "train_loss"]:
            logs.pop(key, None)
        if self.engine is not None:
            logs |= {"epsilon": self.engine.epsilon(), "delta": self._delta}
        super().log(logs, *args, **kwargs)

    def save_model(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        """As for `Trainer`, and the privacy spent goes beside the weights."""
        super().save_model(output_dir, *args, **kwargs)
        if self.engine is not None and self.args.should_save:
            folder = Path(output_dir or self.args.output_dir)
            folder.mkdir(parents=True, exist_ok=True)  # Sharded weights are written later.
            (folder / _STATE_FILE).write_text(json.dumps(self.engine.state_dict()))

    @property
    def _batch_size_over_ranks(self) -> int:
        return self.args.per_device_train_batch_size * self.args.gradient_accumulation_steps * self.args.world_size

    @property
    def _batch_size(self) -> int:
        is_sized = hasattr(self._samples, "__len__")  # The loader refuses one that is not.
        return min(self._batch_size_over_ranks, len(self._samples) if is_sized else 1)

    @property
    def _delta(self) -> float:
        return min(1e-5, 0.1 / len(self._samples)) if self._given_delta is None else self._given_delta

    @property
    def _group(self) -> Group:
        return dist.group.WORLD if self.args.world_size > 1 else None

    def _make_engine(self) -> None:
        engine = PrivacyEngine(
            self.model,
            self.optimizer,
            batch_size=self._batch_size,
            dataset_size=len(self._samples),
            steps=None if self._privacy["epsilon"] is None else self.state.max_steps,
            generator=self._generator,
            group=self._group,
            delta=self._delta,
            **self._privacy,
        )
        if self._spent is not None:
            engine.load_state_dict(self._spent)
        self.engine = engine
        packing = self._packing or isinstance(self.data_collator, DataCollatorWithFlattening)
        size, is_casting = self.args.per_device_train_batch_size, self.accelerator.mixed_precision != "no"
        self._pieces = Pieces(engine, self.model, self._losses, self._on_device, size, packing, is_casting)

    def _run(self, piece: list) -> list[Tensor]:
        drawn = [list(map(self._collated, sample if self._user_column else [sample])) for sample in piece]
        return self._pieces.run(drawn, self._joins_items, lambda: self._collated(self.train_dataset[0]))

    def _collated(self, item: Any) -> ItemRows:
        """The collator sees one item at a time, so that it cannot let one change another."""
        require_unpacked(item)  # Its marks may be among the unused columns.
        collate = self.data_collator
        if self.args.remove_unused_columns:
            self._set_signature_columns_if_needed()
            collate = RemoveColumnsCollator(collate, [*self._signature_columns, "labels", "shift_labels"])
        return one_item(collate([item]), getattr(self.model, "main_input_name", ""))

    def _on_device(self, rows: ItemRows) -> ItemRows:
        return ItemRows(self._prepare_inputs(dict(rows)), rows.owners)

    def _losses(self, rows: ItemRows) -> Tensor:
        with self.compute_loss_context_manager():
            return self.sample_losses(self.model, ItemRows(rows, rows.owners))

    def _require_private_settings(self) -> None:
        for cause in (cause for cause, applies in self._refusals().items() if applies):
            raise UnsupportedError(f"{type(self).__name__} cannot train with these settings. {cause}.")

    def _ignores_compute_loss(self) -> bool:
        """Tell whether a class has its own `compute_loss`, and none before it says what that is for each item."""
        own = [vars(kind) for kind in type(self).__mro__ if kind not in (PrivateTrainer, Trainer)]
        first = next((names for names in own if "compute_loss" in names or "sample_losses" in names), None)
        return first is not None and "sample_losses" not in first

    def _refusals(self) -> dict[str, bool]:
        args, kind = self.args, self.accelerator.distributed_type.value
        return {
            "fp16 skips the steps that overflow, which tells of the batch. Use bf16": (
                args.fp16 or self.accelerator.mixed_precision == "fp16"
            ),
            "compute_loss and compute_loss_func give one loss for the batch. Override sample_losses instead": (
                self.compute_loss_func is not None or self._ignores_compute_loss()
            ),
            "NEFTune scales its noise by the longest text in the batch. Leave out neftune_noise_alpha": (
                args.neftune_noise_alpha is not None
            ),
            "The number of tokens seen is not private. Leave out include_num_input_tokens_seen": (
                args.include_num_input_tokens_seen not in ("no", False)
            ),
            "auto_find_batch_size restarts when a batch is too large, which tells of the batch. Leave it out": (
                args.auto_find_batch_size
            ),
            "This optimizer steps inside the backward pass, before any noise. Use another, such as AdamW": (
                any(name in str(args.optim).lower() for name in ("lomo", "layerwise"))
            ),
            "torch_compile hides the samples from the engine. Leave it out": args.torch_compile,
            "Each process must have samples of its own. Start several devices with torchrun, as replicas or with FSDP "
            "of version 2": (
                args.n_gpu > 1
                or not (kind == "NO" or kind.startswith("MULTI_") or self.accelerator.is_fsdp2)
                or self.get_total_train_batch_size(args) < self._batch_size_over_ranks
            ),
        }


class _OnTrainBegin(TrainerCallback):
    """Calls a function once the optimizer is made and the number of steps is known."""

    def __init__(self, function: Callable[[], None]) -> None:
        self._function = function

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self._function()
