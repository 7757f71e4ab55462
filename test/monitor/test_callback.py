"""`MonitorCallback` in Hugging Face's trainer and in TRL's."""

import copy

import pytest
import torch
from transformers import Trainer, TrainerCallback, TrainingArguments
from trl import DPOTrainer, SFTTrainer

from curvext import UnsupportedError
from curvext.integrations.transformers import MonitorCallback
from curvext.integrations.trl import PrivateSFTTrainer
from test import devices
from test.integrations.test_trl import (  # noqa: F401
    PAIRS,
    TEXTS,
    gradients_alone,
    in_a_folder_and_offline,
    network,
    trainer_for,
)
from test.monitor.support import assert_describes, rows_of
from test.support import hook_counts

pytestmark = [
    pytest.mark.no_default_device,
    pytest.mark.usefixtures("trainers_on_the_device"),
    pytest.mark.filterwarnings("error::curvext.AssumptionWarning", "error:The loss mixes"),
]
IN_PIECES = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
TOKENS = [[4, 5, 6], [4, 5, 7], [4, 8, 6], [9, 5, 6]]


class Logger(TrainerCallback):
    """Stands before the monitor's callback, as TensorBoard's does."""

    def __init__(self):
        self.seen = []

    def on_log(self, args, state, control, logs, **kwargs):
        self.seen.append(dict(logs))


def trainer_of(model, *callbacks, kind=Trainer, **options):
    options |= IN_PIECES | {
        "max_steps": 3,
        "logging_steps": 3,
        "use_cpu": devices.chosen.type == "cpu",
        "disable_tqdm": True,
    }
    args = TrainingArguments("out", **{"save_strategy": "no"} | options)
    items = [{"input_ids": row, "labels": row} for row in TOKENS]
    return kind(copy.deepcopy(model), args, train_dataset=items, callbacks=list(callbacks))


def test_the_numbers_reach_all_loggers_and_the_run_is_the_same():
    model, logger, callback = network(attention_dropout=0.0), Logger(), MonitorCallback(every=2)
    plain, watched = trainer_of(model), trainer_of(model, logger, callback, save_strategy="steps", save_steps=2)
    plain.train(), watched.train()
    torch.testing.assert_close(watched.model.state_dict(), plain.model.state_dict(), rtol=0, atol=0)
    history = watched.state.log_history
    assert [(entry["step"], "loss" in entry) for entry in history[:3]] == [(1, False), (3, False), (3, True)]
    assert history[2] == plain.state.log_history[0]
    rows = rows_of([model(ids, labels=ids).loss / 4 for ids in torch.tensor(TOKENS)[:, None]], model)
    for entry in (history[0], logger.seen[0], callback.monitor.history[0]):
        assert_describes(entry, rows, rel=1e-3)
    assert set(hook_counts(watched.model)) == {(0, 0)} and "compute_loss" not in vars(watched)
    trainer_of(model, callback).train(resume_from_checkpoint="out/checkpoint-2")
    assert [entry["step"] for entry in callback.monitor.history] == [2]


@pytest.mark.parametrize(
    ("kind", "items", "config"),
    [
        (SFTTrainer, TEXTS, IN_PIECES),
        (SFTTrainer, TEXTS, {"padding_free": True, "pad_to_multiple_of": 16}),
        (DPOTrainer, PAIRS, IN_PIECES),
    ],
    ids=["padded", "packed", "pairs"],
)
def test_a_sample_is_an_item_in_trls_trainers(kind, items, config):
    model, callback = network(), MonitorCallback(layers=True)
    options = {"ref_model": network(seed=1)} if kind is DPOTrainer else {}
    rows = torch.cat([g.flatten(1) for g in gradients_alone(kind, model, items, config, **options)], 1).double()
    trainer = trainer_for(kind, model, items, config, **options)
    counts = torch.tensor([len(item["input_ids"]) - 1 if kind is SFTTrainer else 1 for item in trainer.train_dataset])
    trainer.add_callback(callback)
    trainer.train()
    logged, own = trainer.state.log_history[:2]
    assert_describes(logged, rows * (counts / counts.sum())[:, None], rel=1e-3)
    assert "noise_scale/lm_head" in logged and "entropy" in own


def test_a_step_that_goes_around_the_accelerator_gets_one_warning():
    class Own(Trainer):
        def training_step(self, model, inputs, count):
            (loss := model(**inputs).loss).backward()
            return loss.detach()

    with pytest.warns(UserWarning, match="does not call accelerator.backward") as said:
        trainer_of(network(), MonitorCallback(), kind=Own).train()
    assert sum("monitor" in str(each.message) for each in said) == 1


def test_a_private_trainer_is_refused():
    options = {"max_norm": 1.0, "noise_multiplier": 1.0}
    with pytest.raises(UnsupportedError, match="without noise"):
        trainer_for(PrivateSFTTrainer, network(), TEXTS, callbacks=[MonitorCallback], **options)
    trainer = trainer_for(PrivateSFTTrainer, network(), TEXTS, **options)
    trainer.add_callback(MonitorCallback())
    with pytest.raises(UnsupportedError, match="without noise"):
        trainer.train()
