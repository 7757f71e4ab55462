"""A Hugging Face `Trainer` that trains with differential privacy."""

import inspect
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
from transformers import PreTrainedModel, Trainer, TrainerCallback
from transformers.trainer_utils import RemoveColumnsCollator, TrainOutput, get_last_checkpoint

from curvext._engine.base.errors import UnsupportedError, warn
from curvext._engine.base.ranks import Group
from curvext._engine.drivers.datasets.batch import evaluation_mode
from curvext.privacy import PrivacyEngine, poisson_loader
from curvext.privacy._randomness import fresh_secret, stream, torch_generator
from curvext.privacy._rows import LABELS, require_unpacked, row_losses, separate_rows

_STATE_FILE = "privacy.json"


class PrivateTrainer(Trainer):
    """A `Trainer` for language models and classifiers whose steps are those of a `PrivacyEngine`.

    A sample is an item of `train_dataset`. Each step draws its samples by Poisson sampling. Their expected number is
    the trainer's total batch size, and they are run in pieces of `per_device_train_batch_size`. A sample's loss is the
    one that it would have alone: for a language model, the mean over its own tokens. Logs hold `epsilon` and `delta`.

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
        **kwargs: As for `Trainer`.

    Attributes:
        engine: The `PrivacyEngine`, once training has begun.
    """

    def __init__(
        self,
        *args: Any,
        max_norm: float,
        noise_multiplier: float | None = None,
        epsilon: float | None = None,
        delta: float | None = None,
        clipping: Literal["flat", "per_layer", "automatic"] = "flat",
        accountant: Literal["rdp", "pld"] = "rdp",
        generator: torch.Generator | None = None,
        log_loss: bool = False,
        **kwargs: Any,
    ) -> None:
        if (noise_multiplier is None) == (epsilon is None) or (epsilon is not None and delta is None):
            raise ValueError("Give either noise_multiplier, or else epsilon and delta.")
        self.engine: PrivacyEngine | None = None
        self._privacy: dict[str, Any] = {
            "max_norm": max_norm,
            "noise_multiplier": noise_multiplier,
            "epsilon": epsilon,
            "clipping": clipping,
            "accountant": accountant,
        }
        self._given_delta, self._generator, self._logs_loss, self._shifts = delta, generator, log_loss, False
        self._spent: Mapping[str, Any] | None = None
        super().__init__(*args, **kwargs)
        self._require_private_settings()
        self.callback_handler.callbacks.insert(0, _OnTrainBegin(self._make_engine))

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
        generator = self._generator
        if generator is not None:  # A resumed run must not draw the first batches again.
            source = stream(fresh_secret(generator), "batches", json.dumps(self._spent))
            generator = torch_generator(source, torch.device("cpu"))
        options = {"piece_size": self.args.per_device_train_batch_size, "generator": generator, "group": self._group}
        batch_size, slots = self._batch_size, self.args.gradient_accumulation_steps
        draws = iter(poisson_loader(self.train_dataset, batch_size, steps=sys.maxsize, collate_fn=list, **options))
        return DataLoader(
            range(math.ceil(len(self.train_dataset) / batch_size) * slots),  # type: ignore[arg-type]
            collate_fn=lambda slot: {"pieces": next(draws) if (slot[0] + 1) % slots == 0 else ()},
        )

    def num_examples(self, dataloader: DataLoader) -> int:
        is_training = isinstance(getattr(dataloader, "dataset", None), range)
        return len(self.train_dataset) if is_training else super().num_examples(dataloader)

    def training_step(self, model: nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Tensor:
        """Give the pieces to the engine. They bypass the wrapper, whose ranks would all have to run equally many."""
        assert self.engine is not None
        model.train()
        if callable(getattr(self.optimizer, "train", None)):
            self.optimizer.train()
        total, count = torch.zeros((), device=self.args.device), 0
        for piece in filter(None, inputs["pieces"]):
            losses = self._losses(self._rows(piece))
            self.engine.backward(losses)
            if self._logs_loss:
                total, count = total + losses.detach().sum().to(total), count + len(losses)
        return total / max(count, 1)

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
            Path(output_dir or self.args.output_dir, _STATE_FILE).write_text(json.dumps(self.engine.state_dict()))

    @property
    def _batch_size(self) -> int:
        per_rank = self.args.per_device_train_batch_size * self.args.gradient_accumulation_steps
        is_sized = hasattr(self.train_dataset, "__len__")  # The loader refuses one that is not.
        return min(per_rank * self.args.world_size, len(self.train_dataset) if is_sized else 1)

    @property
    def _delta(self) -> float:
        return min(1e-5, 0.1 / len(self.train_dataset)) if self._given_delta is None else self._given_delta

    @property
    def _group(self) -> Group:
        return dist.group.WORLD if self.args.world_size > 1 else None

    @property
    def _base_model(self) -> nn.Module:
        return self.model.get_base_model() if hasattr(self.model, "get_base_model") else self.model

    def _setting(self, name: str) -> Any:
        return getattr(getattr(self._base_model, "config", None), name, None)

    def _make_engine(self) -> None:
        self._read_own_loss()
        engine = PrivacyEngine(
            self.model,
            self.optimizer,
            batch_size=self._batch_size,
            dataset_size=len(self.train_dataset),
            steps=None if self._privacy["epsilon"] is None else self.state.max_steps,
            generator=self._generator,
            group=self._group,
            delta=self._delta,
            **self._privacy,
        )
        if self._spent is not None:
            engine.load_state_dict(self._spent)
        self.engine = engine

    def _rows(self, piece: list) -> dict[str, Any]:
        collate = self.data_collator
        require_unpacked(piece[0])  # Its marks may be among the unused columns.
        if self.args.remove_unused_columns:
            columns = [*inspect.signature(self._base_model.forward).parameters, "label", "label_ids", *LABELS]
            collate = RemoveColumnsCollator(collate, columns)
        main_input, has_encoder = getattr(self.model, "main_input_name", ""), self._setting("is_encoder_decoder")
        return self._prepare_inputs(separate_rows(collate(piece), len(piece), main_input, bool(has_encoder)))

    def _losses(self, rows: dict[str, Any]) -> Tensor:
        """The model gets labels only if it needs them, since its own loss would take time and memory."""
        labels = inspect.signature(self._base_model.forward).parameters.get("labels")
        needs_labels = self._setting("is_encoder_decoder") or (labels and labels.default is labels.empty)
        with self.compute_loss_context_manager():
            output = self.model(**{key: value for key, value in rows.items() if needs_labels or key not in LABELS})
        logits = _logits(output, after_loss=bool(needs_labels))
        return row_losses(logits, rows, self._shifts, self._setting("problem_type"), self.args.label_smoothing_factor)

    @torch.no_grad()
    def _read_own_loss(self) -> None:
        """See on one sample whether the model shifts its labels, and say so if its loss is not the one to be used."""
        rows, base = self._rows([self.train_dataset[0]]), self._base_model
        with evaluation_mode(self.model), self.compute_loss_context_manager():
            output = self.model(**rows)
        logits, problem = _logits(output, after_loss=True), self._setting("problem_type")
        own = output.get("loss") if isinstance(output, Mapping) else None if output is logits else output[0]
        errors = [
            0.0 if own is None else float((row_losses(logits, rows, shifts, problem, 0.0).sum() / own.sum() - 1).abs())
            for shifts in (False, True)
        ]
        if isinstance(base, PreTrainedModel):
            self._shifts = base.can_generate() and not self._setting("is_encoder_decoder")
        elif logits.ndim < 3 or min(errors) < max(errors):
            self._shifts = errors[True] < errors[False]
        else:
            raise UnsupportedError(
                "The model's loss on the first sample does not show whether a position predicts its own label or the "
                "next. Have the model return its loss, and start the data set with a sample that has labels."
            )
        has_auxiliary = isinstance(output, Mapping) and output.get("aux_loss") is not None
        if has_auxiliary or errors[self._shifts] > 0.02:
            warn(
                "The model's own loss differs from the plain loss of its logits and labels, which PrivateTrainer uses. "
                "The rest, such as a router's balancing loss across the batch, is left out. To train on another loss "
                "for each sample, use PrivacyEngine."
            )

    def _require_private_settings(self) -> None:
        args, kind = self.args, self.accelerator.distributed_type.value
        refused = {
            "fp16 skips the steps that overflow, which tells of the batch. Use bf16": (
                args.fp16 or self.accelerator.mixed_precision == "fp16"
            ),
            "compute_loss and compute_loss_func give one loss for the batch. For your own loss, use PrivacyEngine": (
                self.compute_loss_func is not None or type(self).compute_loss is not Trainer.compute_loss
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
            "It runs whole replicas, one in each process. Start several devices with torchrun, or use PrivacyEngine "
            "with fully_shard": args.n_gpu > 1 or not (kind == "NO" or kind.startswith("MULTI_")),
        }
        for cause in (cause for cause, applies in refused.items() if applies):
            raise UnsupportedError(f"PrivateTrainer cannot train with these settings. {cause}.")


class _OnTrainBegin(TrainerCallback):
    """Calls a function once the optimizer is made and the number of steps is known."""

    def __init__(self, function: Callable[[], None]) -> None:
        self._function = function

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self._function()


def _logits(output: Any, after_loss: bool) -> Tensor:
    if isinstance(output, Mapping):
        output = output.get("logits")
    elif isinstance(output, tuple | list):
        output = output[after_loss] if len(output) > after_loss else None
    if not isinstance(output, Tensor) or not output.ndim:
        raise UnsupportedError(
            "PrivateTrainer computes each sample's loss from the model's logits, and this model returns none. Return "
            "them as 'logits', or use PrivacyEngine."
        )
    return output
