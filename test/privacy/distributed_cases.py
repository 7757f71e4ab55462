"""What each of two ranks runs. Both have the same seeds, unless a case says otherwise."""

import copy
import json
import os
import tempfile
from contextlib import chdir, contextmanager
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate import DistributedType, PartialState
from accelerate.state import AcceleratorState
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.data import TensorDataset

from curvext import UnsupportedError
from curvext._engine.base.ranks import gather, whole
from curvext._engine.base.torch.sharding import is_sharded
from curvext.integrations.transformers import PrivateTrainer
from curvext.privacy import poisson_loader
from curvext.privacy._shards import stored_parameters
from test.integrations import test_trl
from test.privacy.support import MAX_NORM, clipped, clipped_by_loop, private, seeded
from test.privacy.test_loader import assert_independent_coins, inclusions
from test.privacy.test_noise import assert_uncorrelated
from test.privacy.tiny import Bigram, assert_steps_by_the_clipped_mean, gpt2, llama, padded, texts, trainer_for, weights
from test.support import Apply, batch, mlp, sample_losses


def sharded(model, shape=(2,), names=None, ignores=False):
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=names)
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh, ignored_params={model[-1].bias} if ignores else None)


WRAPPERS = {
    "a group": lambda model: model,
    "DDP": DistributedDataParallel,
    "DDP, after the engine": DistributedDataParallel,
    "DDP, unused parameters": partial(DistributedDataParallel, find_unused_parameters=True),
    "DDP, bucket views": partial(DistributedDataParallel, gradient_as_bucket_view=True),
    "DDP, a static graph": partial(DistributedDataParallel, static_graph=True),
    "fully_shard": sharded,
    "fully_shard, an ignored parameter": partial(sharded, ignores=True),
    "fully_shard, replicas": partial(sharded, shape=(2, 1), names=("replicas", "shards")),
}


def engine_for(model, wrapper, **options):
    if wrapper == "DDP, after the engine":
        engine, optimizer = private(model, torch.optim.SGD(model.parameters(), lr=0.1), **options)
        return WRAPPERS[wrapper](model), engine, optimizer
    wrapped = WRAPPERS[wrapper](model)
    optimizer = torch.optim.SGD(wrapped.parameters(), lr=0.1)
    group = dist.group.WORLD if wrapper == "a group" else None
    return wrapped, *private(wrapped, optimizer, group=group, **options)


def whole_grad(optimizer):
    return torch.cat([whole(p.grad).flatten() for p in optimizer.param_groups[0]["params"]])


def sums_over_the_ranks(wrapper, clipping="flat"):
    twin, (x, y) = mlp(), batch(2, n=8)
    model, engine, optimizer = engine_for(copy.deepcopy(twin), wrapper, clipping=clipping, batch_size=4)
    x[7] = torch.nan
    for set_to_none in (True, False, True):
        expected = clipped_by_loop(twin, sample_losses(twin(x[:7]), y[:7]), clipping) / 4
        for rows in [[slice(0, 3), slice(3, 5)], [slice(5, 8), slice(0)]][dist.get_rank()]:
            engine.backward(sample_losses(model(x[rows]), y[rows]))
        optimizer.step()
        assert_close(whole_grad(optimizer), expected)
        optimizer.zero_grad(set_to_none)
        stepped = nn.utils.parameters_to_vector(twin.parameters()) - 0.1 * expected
        nn.utils.vector_to_parameters(stepped, twin.parameters())
        with torch.no_grad():
            assert_close(model(x[:7]), twin(x[:7]))


def adds_noise_once(wrapper, seeds_differ):
    model = nn.Sequential(nn.Linear(50, 100), nn.Linear(100, 50))
    generator = seeded(dist.get_rank() * seeds_differ)
    _, _, optimizer = engine_for(model, wrapper, noise_multiplier=2.0, generator=generator)
    halves = []
    for _ in range(2):
        optimizer.step()
        assert torch.equal(*gather(noise := whole_grad(optimizer), dist.group.WORLD))
        assert noise.std().item() == pytest.approx(2.0 * MAX_NORM, rel=0.03)
        halves += noise[:5000].chunk(2)
    assert_uncorrelated(*halves)


def a_refusal_reaches_both_shards():
    model, engine, optimizer = engine_for(mlp(), "fully_shard")
    x, y = batch()
    losses = sample_losses(model(x), y)
    with pytest.raises(UnsupportedError, match="mix"):
        engine.backward(losses + losses.mean() if dist.get_rank() else losses)
    optimizer.step()
    assert not whole_grad(optimizer).any()
    sample_losses(model(x), y).sum().backward()
    with pytest.raises(UnsupportedError, match="has a .grad"):
        optimizer.step()


def shards_the_batches(seeds_differ):
    options = {"piece_size": 2, "generator": seeded(dist.get_rank() * seeds_differ), "group": dist.group.WORLD}
    steps = list(poisson_loader(range(11), 3, steps=2000, collate_fn=list, **options))
    assert_independent_coins(sum(gather(inclusions(steps, 11), dist.group.WORLD)), 3 / 11)
    assert np.array_equal(*gather([len(pieces) for pieces in steps], dist.group.WORLD))
    for sizes in ([len(piece) for piece in pieces] for pieces in steps):
        assert max(sizes) <= 2 and (all(sizes) or max(sizes) <= 1)


def a_loader_without_a_group_warns():
    with pytest.warns(UserWarning, match="no group"):
        poisson_loader(TensorDataset(torch.ones(4)), 2)


def trains():
    with tempfile.TemporaryDirectory() as folder:
        assert_steps_by_the_clipped_mean(gpt2(), texts(), folder, {"per_device_train_batch_size": 1})
        arguments = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 1, "max_steps": 10}
        trainer = trainer_for(model := Bigram(), texts(), folder, arguments | {"logging_steps": 10}, noise_multiplier=1)
        trainer.train()
    assert torch.equal(*gather(weights(model), dist.group.WORLD))
    assert trainer.engine.state_dict()["history"] == [{"sample_rate": 1 / 3, "noise_multiplier": 1.0, "steps": 10}]


class Sharding(PrivateTrainer):
    """Accelerate shards only where it sees an accelerator."""

    def create_accelerator_and_postprocess(self):
        PartialState._shared_state["distributed_type"] = DistributedType.MULTI_GPU
        super().create_accelerator_and_postprocess()


@contextmanager
def common_folder():
    with tempfile.TemporaryDirectory() as folder, patch.dict(os.environ):
        try:
            yield gather(folder, dist.group.WORLD)[0]
            dist.barrier()
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)


def whole_weights(model):
    return torch.cat([whole(p.detach()).flatten() for p in stored_parameters(model) if p.requires_grad])


class NeedsLabels(transformers.LlamaForCausalLM):
    """An experiment then fails in the middle of a forward pass."""

    def forward(self, input_ids, attention_mask, labels=None):
        output = super().forward(input_ids, attention_mask, labels=labels)
        assert labels is not None
        return output


def rotary_switch():
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 8.0}
    return llama(rope_parameters=rope, max_position_embeddings=7)


def shards_in_the_trainer(make, **options):
    """The ranks get four samples and three, of other lengths."""
    model, data = make(), [item | {"id": number // 2} for number, item in enumerate(texts() + texts()[:1])]
    twins = [copy.deepcopy(model) for _ in data]
    rows = [torch.autograd.grad(m(**padded([item])).loss, list(m.parameters())) for m, item in zip(twins, data)]
    gradients = [torch.stack(column) for column in zip(*rows)]
    if "user_column" in options:
        gradients = [torch.stack([pair.mean(0) for pair in each.split(2)]) for each in gradients]
    expected = weights(model) - clipped(gradients) / len(gradients[0])
    with common_folder() as folder:
        trainer_for(model, data, folder, {"fsdp": True}, Sharding, max_norm=MAX_NORM, **options).train()
        assert is_sharded(model)
        assert_close(whole_weights(model), expected)


def shards_in_trl(private_kind, items, config):
    """The ranks get two items and one. TRL's statistics would have them wait for each other."""
    model, options = test_trl.network(), {"peft_config": test_trl.lora()}
    with common_folder() as folder, chdir(folder), patch("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True):
        gradients = test_trl.gradients_alone(private_kind.__bases__[1], model, items[:3], config, **options)
        AcceleratorState._reset_state(reset_partial_state=True)
        kind, config = type("Sharded", (private_kind, Sharding), {}), config | {"fsdp": True}
        trainer = test_trl.trainer_for(kind, model, items[:3], config, max_norm=MAX_NORM, noise_multiplier=0, **options)
        expected = weights(trainer.model) - clipped(gradients) / 3
        trainer.train()
        assert is_sharded(trainer.model)
        assert_close(whole_weights(trainer.model), expected)


def resumes_when_sharded(kind):
    start, data, found = gpt2(), texts(), []
    arguments = {"fsdp": True, "fsdp_config": {"state_dict_type": kind}, "save_strategy": "steps", "save_steps": 1}
    arguments |= {"optim": "adamw_torch", "learning_rate": 0.01, "max_steps": 2}
    with common_folder() as folder:
        for checkpoint in (None, f"{folder}/checkpoint-1"):
            trainer = trainer_for(model := copy.deepcopy(start), data, folder, arguments, Sharding)
            trainer.train(checkpoint)
            found.append(whole_weights(model))
            dist.barrier()
            state = json.loads(Path(folder, "checkpoint-2", "privacy.json").read_text())
            assert state == trainer.engine.state_dict() and state["history"][0]["steps"] == 2
    assert_close(*found, atol=1e-3, rtol=0)
    assert (found[0] - weights(start)).abs().max() > 0.015


def a_frozen_part_that_mixes_on_one_shard():
    model = nn.Sequential(nn.Sequential(Apply(lambda x: x - x.mean(0)), nn.Linear(4, 3)), nn.Tanh())
    model, engine, _ = engine_for(model, "fully_shard")
    x, y = (tensor[: 1 + 5 * dist.get_rank()] for tensor in batch())
    with pytest.raises(UnsupportedError, match="no gradient"):
        engine.backward(sample_losses(model(x), y))


def a_count_over_the_ranks():
    model, engine, optimizer = engine_for(mlp(), "DDP", noise_multiplier=1.0, batch_size=2)
    engine.backward(sample_losses(model(torch.randn(12, 4)), torch.zeros(12, dtype=torch.long)))
    with pytest.raises(UnsupportedError, match="far more samples"):
        optimizer.step()


CASES = {
    **{f"sum, {wrapper}": partial(sums_over_the_ranks, wrapper) for wrapper in WRAPPERS},
    "sum, fully_shard, per layer": partial(sums_over_the_ranks, "fully_shard", "per_layer"),
    **{
        f"noise, {wrapper}, {seeds} seeds": partial(adds_noise_once, wrapper, seeds == "other")
        for wrapper in WRAPPERS
        for seeds in ("equal", "other")
        if not wrapper.startswith("DDP, ")
    },
    "refusal, fully_shard": a_refusal_reaches_both_shards,
    **{f"loader, {seeds} seeds": partial(shards_the_batches, seeds == "other") for seeds in ("equal", "other")},
    "loader, no group": a_loader_without_a_group_warns,
    "refusal of values, fully_shard": a_frozen_part_that_mixes_on_one_shard,
    "refusal of the count, DDP": a_count_over_the_ranks,
    "PrivateTrainer": trains,
    "PrivateTrainer, FSDP, tied weights": partial(shards_in_the_trainer, gpt2),
    "PrivateTrainer, FSDP, labels needed": partial(shards_in_the_trainer, lambda: NeedsLabels(llama().config)),
    "PrivateTrainer, FSDP, each alone": partial(shards_in_the_trainer, rotary_switch),
    "PrivateTrainer, FSDP, packed people": partial(shards_in_the_trainer, llama, packing=True, user_column="id"),
    "PrivateSFTTrainer, FSDP": partial(shards_in_trl, test_trl.PrivateSFTTrainer, test_trl.TEXTS, {"packing": True}),
    "PrivateDPOTrainer, FSDP": partial(shards_in_trl, test_trl.PrivateDPOTrainer, test_trl.PAIRS, {}),
    **{
        f"PrivateTrainer, {kind}": partial(resumes_when_sharded, kind)
        for kind in ("FULL_STATE_DICT", "SHARDED_STATE_DICT")
    },
}
