"""`PrivateTrainer` against each sample's own gradient, and on each way to void the guarantee."""

import copy
import json
import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from accelerate.utils import send_to_device

transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")

from curvext import UnsupportedError  # noqa: E402
from curvext.integrations.transformers import PrivateTrainer  # noqa: E402
from test.privacy.support import MAX_NORM, clipped_by_loop, seeded  # noqa: E402
from test.privacy.tiny import (  # noqa: E402
    SIZES,
    Bigram,
    assert_steps_by_the_clipped_mean,
    gpt2,
    llama,
    padded,
    texts,
    trainer_for,
    weights,
)

pytestmark = [
    pytest.mark.no_default_device,
    pytest.mark.usefixtures("trainers_on_the_device"),
    pytest.mark.filterwarnings("error::UserWarning"),
]


@pytest.fixture(autouse=True)
def own_accelerator(monkeypatch):
    """Accelerate keeps the precision for the whole process."""
    from accelerate.state import AcceleratorState

    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def bert(kind, **options):
    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    return kind(transformers.BertConfig(**SIZES, **no_dropout, intermediate_size=8, initializer_range=0.3, **options))


def lora(model, task="CAUSAL_LM", **options):
    config = peft.LoraConfig(task_type=task, r=2, init_lora_weights=False, **options or {"fan_in_fan_out": True})
    return peft.get_peft_model(model, config)


def a_class(ids):
    return ids[0] % 3


CLASSIFIER = transformers.BertForSequenceClassification
T5 = {"vocab_size": 11, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2, "dropout_rate": 0.0}
TASKS = {
    "causal": (gpt2, lambda ids: ids),
    "causal, with a prompt": (gpt2, lambda ids: ids.masked_fill(torch.arange(len(ids)) < len(ids) // 2, -100)),
    "lora": (lambda: lora(gpt2()), lambda ids: ids),
    "prompt tuning": (
        lambda: peft.get_peft_model(gpt2(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)),
        lambda ids: ids,
    ),
    "classes": (lambda: bert(CLASSIFIER, num_labels=3), a_class),
    "classes, lora": (lambda: lora(gpt2(transformers.GPT2ForSequenceClassification, num_labels=3), "SEQ_CLS"), a_class),
    "regression": (lambda: bert(CLASSIFIER, num_labels=1), lambda ids: ids[0] / 3),
    "several labels": (lambda: bert(CLASSIFIER, num_labels=2), lambda ids: (ids[:2] % 2).float()),
    "tokens": (lambda: bert(transformers.BertForTokenClassification, num_labels=3), lambda ids: ids % 3),
    "encoder and decoder": (
        lambda: transformers.T5ForConditionalGeneration(transformers.T5Config(**T5, decoder_start_token_id=0)),
        lambda ids: ids.flip(0),
    ),
}


@pytest.mark.parametrize("task", TASKS)
def test_a_step_is_the_mean_of_each_samples_clipped_gradient(task, tmp_path):
    make, label = TASKS[task]
    assert assert_steps_by_the_clipped_mean(make(), texts(label), tmp_path) == [(2, 9), (2, 4), (2, 5)]


@pytest.mark.parametrize("shifts", [False, True])
def test_a_plain_module_is_asked_whether_it_shifts_labels(shifts, tmp_path):
    data = [texts(lambda ids: torch.full_like(ids, -100))[0], *texts()[1:]]  # The first tells nothing.
    assert len(assert_steps_by_the_clipped_mean(Bigram(shifts), data, tmp_path)) == 3


@pytest.mark.parametrize(
    ("arguments", "options"),
    [
        ({"per_device_train_batch_size": 8, "gradient_accumulation_steps": 1}, {"clipping": "per_layer"}),
        ({"gradient_checkpointing": True}, {"clipping": "automatic"}),
        ({"bf16": True}, {"tolerance": 0.1}),
        ({}, {"data_collator": partial(padded, label_padding=0)}),
        ({}, {"data_collator": partial(padded, side="left")}),
    ],
    ids=["one piece", "checkpointing", "bf16", "labels on the padding", "padding on the left"],
)
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_settings_that_change_nothing(arguments, options, tmp_path):
    model = lora(gpt2()) if arguments else gpt2()
    assert len(assert_steps_by_the_clipped_mean(model, texts(), tmp_path, arguments, **options)) <= 3


def gemma(**options):
    sizes = SIZES | {"intermediate_size": 8, "num_key_value_heads": 2, "head_dim": 4, "initializer_range": 0.3}
    return transformers.Gemma2ForCausalLM(transformers.Gemma2Config(**sizes, **options))


@pytest.mark.parametrize(("cap", "width"), [(None, 1), (2.0, 11)])
def test_logits_are_made_only_for_a_model_that_changes_them(cap, width, tmp_path):
    model, widths = gemma(final_logit_softcapping=cap), []
    model.register_forward_hook(
        lambda _, __, output: torch.is_grad_enabled() and widths.append(output[0].shape) or None
    )
    assert len(assert_steps_by_the_clipped_mean(model, texts(), tmp_path)) == 3
    assert widths[-1] == (2, 5, width) and "forward" not in vars(model.lm_head)


def test_label_smoothing(tmp_path):
    def smoothed(output, sample):
        return F.cross_entropy(output.logits[0, :-1], sample["labels"][1:], label_smoothing=0.2)

    assert_steps_by_the_clipped_mean(gpt2(), texts(), tmp_path, {"label_smoothing_factor": 0.2}, smoothed)


def test_a_balancing_loss_is_over_each_samples_own_tokens(tmp_path):
    sizes = SIZES | {"intermediate_size": 8, "num_key_value_heads": 2, "num_local_experts": 3, "initializer_range": 0.3}
    model = transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes, output_router_logits=True))

    assert len(assert_steps_by_the_clipped_mean(model, texts(), tmp_path)) == 6


def with_restarts(samples):
    batch = padded(samples)
    return batch | {"position_ids": torch.arange(batch["labels"].shape[1]).expand(len(samples), -1) % 2}


def test_items_that_were_packed_beforehand_are_refused(tmp_path):
    with pytest.raises(UnsupportedError, match="packing=True"):
        trainer_for(gpt2(), texts(), tmp_path, data_collator=with_restarts).train()
    with pytest.raises(UnsupportedError, match="packing=True"):
        trainer_for(gpt2(), [item | {"seq_lengths": [1, 1]} for item in texts()], tmp_path).train()


WHOLE = {"per_device_train_batch_size": 6, "gradient_accumulation_steps": 1}
FLATTENING = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)


@pytest.mark.parametrize(
    ("options", "shapes"),
    [
        ({"packing": True}, [(1, 27)]),
        ({"packing": 12}, [(1, 12), (1, 11), (1, 4)]),
        ({"data_collator": lambda items: FLATTENING(items), "packing": True}, [(1, 27)]),
        ({"data_collator": transformers.DataCollatorWithFlattening(return_position_ids=False)}, [(1, 27)]),
    ],
)
@pytest.mark.parametrize("make", [llama, lambda: lora(llama(), target_modules=["down_proj"])], ids=["all", "lora"])
def test_drawn_items_are_packed(make, options, shapes, tmp_path):
    assert assert_steps_by_the_clipped_mean(make(), texts(), tmp_path, WHOLE, **options) == shapes


def test_items_are_padded_where_attention_would_cross_a_packed_row(tmp_path):
    model = bert(transformers.BertForMaskedLM)
    assert assert_steps_by_the_clipped_mean(model, texts(), tmp_path, WHOLE, packing=True) == [(6, 9)]


class SquaredLogits(PrivateTrainer):
    def sample_losses(self, model, batch):
        logits = model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits
        return self.reduce(logits.square().sum(2) * batch["attention_mask"])


@pytest.mark.parametrize(("reduce", "passes"), [(partial(torch.sum, dim=1), 3), (partial(torch.mean, dim=1), 6)])
def test_an_objective_of_ones_own_is_what_it_gives_for_each_item_alone(reduce, passes, tmp_path):
    def loss(output, sample):
        return reduce(output.logits.square().sum(2))[0]

    kind = type("Own", (SquaredLogits,), {"reduce": staticmethod(reduce)})
    assert len(assert_steps_by_the_clipped_mean(gpt2(), texts(), tmp_path, loss=loss, kind=kind)) == passes


@pytest.mark.parametrize(
    ("reduce", "phrase"), [(torch.mean, "one loss for each item"), (lambda x: x.sum(1) - x.mean() / 2, "mix")]
)
def test_an_objective_for_the_whole_batch_is_refused(reduce, phrase, tmp_path):
    kind = type("Own", (SquaredLogits,), {"reduce": staticmethod(reduce)})
    with pytest.raises(UnsupportedError, match=phrase):
        trainer_for(gpt2(), texts(), tmp_path, kind=kind).train()


@pytest.mark.parametrize(("size", "packing"), [(2, False), (6, False), (6, True)])
def test_all_rows_of_a_person_are_one_sample(size, packing, tmp_path):
    model, data = llama(), [item | {"id": name} for item, name in zip(texts(), "abacaa")]
    losses = [torch.stack([model(**padded([i])).loss for i in data if i["id"] == name]).mean() for name in "abc"]
    expected, before = clipped_by_loop(model, torch.stack(losses)) / 3, weights(model)
    options = {"user_column": "id", "packing": packing, "max_norm": MAX_NORM}
    trainer = trainer_for(model, data, tmp_path, {"per_device_train_batch_size": size}, **options)
    trainer.train()
    torch.testing.assert_close(before - weights(model), expected)
    assert trainer.engine.state_dict()["history"][0]["sample_rate"] == 1


@pytest.mark.parametrize(
    ("arguments", "options", "phrase"),
    [
        ({"fp16": True}, {}, "bf16"),
        ({"neftune_noise_alpha": 5.0}, {}, "NEFTune"),
        ({"include_num_input_tokens_seen": "all"}, {}, "tokens seen"),
        ({"auto_find_batch_size": True}, {}, "auto_find"),
        ({"optim": "lomo"}, {}, "inside the backward pass"),
        ({}, {"compute_loss_func": lambda *_, **__: 0}, "one loss for the batch"),
    ],
)
def test_settings_that_would_leak_are_refused(arguments, options, phrase, tmp_path):
    with pytest.raises(UnsupportedError, match=phrase):
        trainer_for(gpt2(), texts(), tmp_path, arguments, **options)


def test_a_collator_with_a_public_seed_is_refused(tmp_path):
    collate = partial(padded)
    collate.seed = 42
    with pytest.raises(ValueError, match="Leave out its seed"):
        trainer_for(gpt2(), texts(), tmp_path, data_collator=collate).train()


def test_a_batch_without_labels_is_refused(tmp_path):
    with pytest.raises(UnsupportedError, match="'labels'"):
        trainer_for(
            gpt2(), texts(), tmp_path, data_collator=lambda samples: {"input_ids": samples[0]["labels"][None]}
        ).train()


def test_a_seq2seq_trainer_evaluates_by_generation(tmp_path, device):
    class Private(PrivateTrainer, transformers.Seq2SeqTrainer):
        pass

    def metrics(prediction):
        return {"tokens": int(prediction.predictions.dtype.kind == "i")}

    model, data = TASKS["encoder and decoder"][0](), texts()
    options = {"predict_with_generate": True, "generation_max_length": 13, "eval_strategy": "steps", "eval_steps": 1}
    arguments = transformers.Seq2SeqTrainingArguments(tmp_path, max_steps=1, use_cpu=device == "cpu", **options)
    trainer = Private(model, arguments, padded, data, data, compute_metrics=metrics, max_norm=1.0, noise_multiplier=3.0)
    trainer.train()
    assert trainer.state.log_history[0]["eval_tokens"] == 1 and trainer.state.log_history[0]["epsilon"] > 0


def test_a_term_in_the_models_loss_is_kept(tmp_path):
    class Weighted(Bigram):
        def forward(self, input_ids, labels, attention_mask, weight):
            output = super().forward(input_ids, labels, attention_mask)
            return output | {"loss": output["loss"] * weight.mean()}

    def collate(items):
        return padded(items) | {"weight": torch.tensor([item["weight"] for item in items])}

    model, data = Weighted(), [item | {"weight": weight} for item, weight in zip(texts(), (1.0, 0.0, -2.0))]
    expected = clipped_by_loop(model, torch.stack([model(**collate([item]))["loss"] for item in data])) / 3
    before = weights(model)
    trainer_for(model, data, tmp_path, data_collator=collate, max_norm=MAX_NORM).train()
    torch.testing.assert_close(before - weights(model), expected)


def test_an_objective_may_build_on_the_models_own(tmp_path):
    class Doubled(PrivateTrainer):
        def sample_losses(self, model, batch):
            return batch.pop("weight") * super().sample_losses(model, batch)

    def collate(items):
        return padded(items) | {"weight": torch.full((len(items),), 2.0)}

    options = {"loss": lambda output, _: 2 * output.loss, "kind": Doubled, "data_collator": collate, "packing": True}
    assert assert_steps_by_the_clipped_mean(llama(), texts(), tmp_path, WHOLE, **options) == [(1, 27)]


def test_the_losses_of_a_padded_batch_can_be_had_without_training(tmp_path, device):
    model, data = gpt2(), texts()
    expected = torch.stack([model(**padded([item])).loss for item in data])
    found = trainer_for(model, data, tmp_path).sample_losses(model, send_to_device(padded(data), device))
    torch.testing.assert_close(found.cpu(), expected)


def test_the_trainers_seed_does_not_fix_dropout_and_a_checkpoint_does_not_count_tokens(tmp_path):
    start, data, found, states = gpt2(), texts(), [], []
    start.transformer.drop.p = 0.5
    for run, items in enumerate([data, data, data[1:2] * 6]):
        trainer_for(model := copy.deepcopy(start), items, tmp_path / str(run), {"save_strategy": "epoch"}).train()
        found.append(weights(model))
        states.append(torch.load(tmp_path / f"{run}/checkpoint-1/rng_state.pth", weights_only=False)["cpu"])
    assert (found[0] - found[1]).norm() > 0.01 and torch.equal(states[0], states[2])


SAMPLED = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2, "learning_rate": 0.01}


def test_logs_hold_the_budget_and_nothing_of_the_data(tmp_path):
    arguments = SAMPLED | {"max_steps": -1, "num_train_epochs": 0.05, "logging_steps": 5}
    trainer = trainer_for(gpt2(), texts() * 100, tmp_path, arguments, noise_multiplier=None, epsilon=3.0, delta=1e-4)
    output = trainer.train()
    logs = trainer.state.log_history
    spent = [entry["epsilon"] for entry in logs]
    assert output.global_step == 15 and spent[0] < spent[1] < spent[2] == output.metrics["epsilon"]
    assert 2.95 < spent[-1] <= 3.0 and math.isnan(output.training_loss) and not trainer.state.total_flos
    assert not any("loss" in key or "norm" in key for entry in (*logs, output.metrics) for key in entry)


def test_the_loss_is_logged_if_asked_for(tmp_path):
    model, data = gpt2(), texts()
    expected = sum(model(**padded([sample])).loss.item() for sample in data) / len(data)
    trainer = trainer_for(model, data, tmp_path, log_loss=True, eval_dataset=data)
    assert trainer.train().training_loss == trainer.state.log_history[0]["loss"] == pytest.approx(expected)
    assert trainer.evaluate()["eval_loss"] > 0


def test_batches_are_poisson_and_may_be_empty(tmp_path):
    sizes = [0]

    class Counter(transformers.TrainerCallback):
        def on_step_begin(self, *args, **kwargs):
            sizes.append(0)

    def counting(samples):
        sizes[-1] += len(samples)
        return padded(samples)

    options = {"data_collator": counting, "callbacks": [Counter()], "generator": seeded()}
    trainer = trainer_for(
        Bigram(), texts() * 3, tmp_path, SAMPLED | {"max_steps": 100, "logging_steps": 100}, **options
    )
    trainer.train()
    drawn = torch.tensor(sizes[1:]).float()
    assert drawn.min() == 0 and abs(drawn.mean() - 2) < 0.5 and abs(drawn.var() - 16 / 9) < 0.8
    assert trainer.engine.state_dict()["history"] == [{"sample_rate": 1 / 9, "noise_multiplier": 0.0, "steps": 100}]


@pytest.mark.parametrize("generator", [lambda: None, seeded], ids=["by the system", "with the same seed"])
def test_resuming_keeps_the_count_and_repeats_no_draw(generator, tmp_path):
    data, batches, noises = [sample | {"id": i} for i, sample in enumerate(texts() * 10)], [[]], []

    class Watcher(transformers.TrainerCallback):
        def on_optimizer_step(self, *args, model, **kwargs):
            noises.append(torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad]))
            batches.append([])

    def watching(samples):
        batches[-1] += [sample["id"] for sample in samples]
        return padded(samples)

    def run(steps, resume=None):
        arguments = {"max_steps": steps, "save_strategy": "steps", "save_steps": 2, "remove_unused_columns": False}
        arguments |= {"per_device_train_batch_size": 5, "learning_rate": 1e-4, "logging_steps": 100}
        options = {"noise_multiplier": 50.0, "generator": generator(), "callbacks": [Watcher()]}
        trainer = trainer_for(lora(gpt2()), data, tmp_path, arguments, data_collator=watching, **options)
        trainer.train(resume)
        return trainer

    run(2)
    resumed = run(4, resume=True)
    state = json.loads((tmp_path / "checkpoint-4" / "privacy.json").read_text())
    assert state == resumed.engine.state_dict() and [phase["steps"] for phase in state["history"]] == [4]
    assert len({tuple(batch) for batch in batches[:4]}) == len(noises) == 4
    assert (torch.corrcoef(torch.stack(noises)) - torch.eye(4)).abs().max() < 0.8
    (tmp_path / "checkpoint-4" / "privacy.json").unlink()
    with pytest.raises(ValueError, match="privacy.json"):
        run(6, resume=True)


def test_the_trainers_seed_does_not_fix_the_noise_and_a_second_run_counts_on(tmp_path):
    data, models = texts(), []
    for _ in range(2):
        torch.manual_seed(0)
        models.append(Bigram())
        trainer = trainer_for(models[-1], data, tmp_path, noise_multiplier=1.0)
        trainer.train()
    assert (weights(models[0]) - weights(models[1])).std() > 0.1
    trainer.train()
    assert trainer.engine.state_dict()["history"][0]["steps"] == 2
