"""Tiny Hugging Face models and data, and a trainer whose one step shows the clipped sum."""

import copy
from contextlib import contextmanager
from unittest.mock import patch

import torch
import transformers
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from curvext.integrations.transformers import PrivateTrainer
from curvext.privacy import PrivacyEngine
from curvext.privacy._experiment import Experiment
from test import devices
from test.privacy.support import clipped
from test.support import trainable

SIZES = {"vocab_size": 11, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "pad_token_id": 0}
LENGTHS = [3, 9, 4, 2, 5, 4]


def gpt2(kind=transformers.GPT2LMHeadModel, **options):
    no_dropout = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    sizes = SIZES | {"n_positions": 16, "bos_token_id": 1, "eos_token_id": 1, "initializer_range": 0.3}
    return kind(transformers.GPT2Config(**sizes, **no_dropout, **options))


def llama(**options):
    sizes = SIZES | {"intermediate_size": 8, "initializer_range": 0.3}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **options))


class Bigram(nn.Module):
    def __init__(self, shifts=True):
        super().__init__()
        self.table, self.shifts = nn.Embedding(11, 11), shifts

    def forward(self, input_ids, labels, attention_mask):
        logits = self.table(input_ids)
        scored, labels = (logits[:, :-1], labels[:, 1:]) if self.shifts else (logits, labels)
        return {"loss": nn.functional.cross_entropy(scored.flatten(0, 1), labels.flatten()), "logits": logits}


def texts(label=lambda ids: ids):
    return [{"input_ids": (ids := torch.randint(1, 11, (n,))), "labels": label(ids), "id": "a"} for n in LENGTHS]


def padded(samples, side="right", label_padding=-100):
    def pad(rows, value=0):
        return pad_sequence(rows, batch_first=True, padding_value=value, padding_side=side)

    ids, labels = ([sample[key] for sample in samples] for key in ("input_ids", "labels"))
    return {
        "labels": pad(labels, label_padding) if labels[0].ndim else torch.stack(labels),
        "attention_mask": pad([torch.ones_like(row) for row in ids]),
        "input_ids": pad(ids),
    }


def trainer_for(model, data, folder, arguments=None, kind=PrivateTrainer, **options):
    """By default each step takes all six samples, in pieces of two."""
    defaults = {
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 3,
        "max_steps": 1,
        "optim": "sgd",
        "learning_rate": 1.0,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 1e-3,
        "logging_steps": 1,
        "save_strategy": "no",
        "use_cpu": devices.chosen.type == "cpu",
        "disable_tqdm": True,
    }
    arguments = transformers.TrainingArguments(str(folder), **defaults | (arguments or {}))
    options = {"max_norm": 1.0, "noise_multiplier": 0.0, "data_collator": padded} | options
    return kind(model, arguments, train_dataset=data, **options)


def weights(model):
    return torch.cat([p.detach().flatten() for p in trainable(model)]).to(torch.get_default_device())


@contextmanager
def trained_shapes(model):
    """Yield the shapes of the batches that reach the engine. Those of experiments do not."""
    shapes, seen, add, run = [], [], PrivacyEngine._add, Experiment.run

    def watch(module, args, kwargs):
        if torch.is_grad_enabled():
            seen.append(tuple(next(iter(args or kwargs.values())).shape))

    def adding(engine, *piece):
        shapes.append(seen[-1])
        add(engine, *piece)

    def trying(*arguments):
        count, outcome = len(seen), run(*arguments)
        del seen[count:]
        return outcome

    with (
        model.register_forward_pre_hook(watch, with_kwargs=True),
        patch.object(PrivacyEngine, "_add", adding),
        patch.object(Experiment, "run", trying),
    ):
        yield shapes


def assert_steps_by_the_clipped_mean(model, data, folder, arguments=None, loss=None, tolerance=1e-4, **options):
    """The reference is the model's own loss, on each sample alone. About half of the gradients are clipped.

    Return the shapes of the batches that the model was trained on.
    """
    twin, before, rows = copy.deepcopy(model), weights(model), []
    for sample in data:
        output = twin(**padded([sample]))
        value = output["loss"] if loss is None else loss(output, sample)
        rows.append(torch.autograd.grad(value, trainable(twin), materialize_grads=True))
    gradients = [torch.stack(column) for column in zip(*rows)]
    max_norm = float(torch.cat([g.flatten(1) for g in gradients], 1).norm(dim=1).median())
    expected = clipped(gradients, options.get("clipping", "flat"), max_norm) / len(data)
    with trained_shapes(model) as shapes:
        trainer_for(model, data, folder, arguments, max_norm=max_norm, **options).train()
    assert (before - weights(model) - expected).norm() < tolerance * expected.norm()
    return shapes
