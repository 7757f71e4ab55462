"""A private step of TRL's trainers is the clipped mean of what TRL's own give for each item alone."""

import copy
import json
from functools import partial

import pytest
import torch
import transformers
from accelerate.utils import send_to_device
from datasets import Dataset
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from tokenizers import Tokenizer, models, pre_tokenizers
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

from curvext import UnsupportedError
from curvext.integrations.trl import PrivateDPOTrainer, PrivateSFTTrainer
from test import devices
from test.privacy.support import clipped
from test.privacy.tiny import trained_shapes, weights
from test.support import trainable

pytestmark = [pytest.mark.no_default_device, pytest.mark.usefixtures("trainers_on_the_device")]

WORDS = ["<pad>", "<eos>", "user", "assistant", *"abcdefghijkl"]
TEMPLATE = (
    "{% for m in messages %}{{ m.role }} {% if m.role == 'assistant' %}{% generation %}{{ m.content }} <eos> "
    "{% endgeneration %}{% else %}{{ m.content }} {% endif %}{% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)
PROMPTS = ["a b ", "c d e f g ", "h ", "i j k "]
ANSWERS = ["c", "a a l", "b k j i h g", "l e"]


def turn(role, content):
    return {"role": role, "content": content}


TEXTS = [{"text": prompt + answer} for prompt, answer in zip(PROMPTS, ANSWERS)]
COMPLETIONS = [{"prompt": prompt, "completion": answer} for prompt, answer in zip(PROMPTS, ANSWERS)]
CHATS = [{"messages": [turn("user", p), turn("assistant", a)] * 2} for p, a in zip(PROMPTS, ANSWERS)]
PAIRS = [{"prompt": p, "chosen": a, "rejected": b} for p, a, b in zip(PROMPTS, ANSWERS, ANSWERS[::-1])]
CHAT_PAIRS = [{key: [turn("user" if key == "prompt" else "assistant", text)] for key, text in p.items()} for p in PAIRS]
SIZES = {"vocab_size": len(WORDS), "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.3, "eos_token_id": 1}


@pytest.fixture(autouse=True)
def in_a_folder_and_offline(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)


def tokenizer():
    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, unk_token="<pad>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "eos_token": "<eos>", "chat_template": TEMPLATE}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special)


def network(family="llama", seed=0, **options):
    torch.manual_seed(seed)
    return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **SIZES | options))


def experts(seed=0):
    return network("mixtral", seed, num_local_experts=3, router_aux_loss_coef=0.5)


def lora():
    return LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")


def trainer_for(kind, model, items, config=None, **options):
    """By default one step of plain SGD takes all four items in one piece."""
    defaults = {"per_device_train_batch_size": 4, "max_steps": 1, "optim": "sgd", "learning_rate": 1.0, "bf16": False}
    defaults |= {
        "lr_scheduler_type": "constant",
        "logging_steps": 1,
        "save_strategy": "no",
        "use_cpu": devices.chosen.type == "cpu",
    }
    args = (SFTConfig if issubclass(kind, SFTTrainer) else DPOConfig)("out", **defaults | (config or {}))
    options = copy.deepcopy(options) | {"train_dataset": Dataset.from_list(items), "processing_class": tokenizer()}
    return kind(model=copy.deepcopy(model), args=args, **options)


def step(kind, model, items, config=None, max_norm=1.0, **options):
    """Return the clipped sum of a step without noise, and the shapes that the model was trained on."""
    trainer = trainer_for(kind, model, items, config, max_norm=max_norm, noise_multiplier=0.0, **options)
    before = weights(trainer.model)
    with trained_shapes(trainer.model) as shapes:
        trainer.train()
    return (before - weights(trainer.model)) * trainer.num_examples(trainer.get_train_dataloader()), shapes


def collated(trainer, items):
    return send_to_device(trainer.data_collator(items), trainer.args.device)


def gradients_alone(kind, model, items, config=None, **options):
    """Return each parameter's `[N, *p]`, from TRL's trainer."""
    unpacked = {key: value for key, value in (config or {}).items() if key not in ("packing", "padding_free")}
    trainer = trainer_for(kind, model, items, unpacked, **options)
    trainer.model.train()
    losses = (trainer.compute_loss(trainer.model, collated(trainer, [item])) for item in trainer.train_dataset)
    rows = [torch.autograd.grad(loss, trainable(trainer.model), materialize_grads=True) for loss in losses]
    return [torch.stack(column).cpu() for column in zip(*rows)]


def assert_steps_as_trl(model, items, config=None, tolerance=1e-4, **options):
    """About half of the gradients are clipped. Return the shapes that the model was trained on."""
    plain, private = (DPOTrainer, PrivateDPOTrainer) if "chosen" in items[0] else (SFTTrainer, PrivateSFTTrainer)
    gradients = gradients_alone(plain, model, items, config, **options)
    max_norm = float(torch.cat([g.flatten(1) for g in gradients], 1).norm(dim=1).median())
    expected = clipped(gradients, "flat", max_norm)
    found, shapes = step(private, model, items, config, max_norm, **options)
    assert (found - expected).norm() < tolerance * expected.norm()
    return shapes


@pytest.mark.parametrize(
    ("items", "config", "shapes"),
    [
        (TEXTS, {}, [(4, 9)]),
        (TEXTS, {"loss_type": "dft", "padding_free": True, "pad_to_multiple_of": 4}, [(1, 27)]),
        (TEXTS, {"packing": True, "max_length": 16}, [(1, 13), (1, 14)]),
        (TEXTS, {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4}, [(1, 4), (1, 6), (1, 8), (1, 9)]),
        (COMPLETIONS, {"label_smoothing_factor": 0.2}, [(4, 9)]),
        (COMPLETIONS, {"max_length": 5}, [(4, 5)]),  # Nothing of one completion is left.
        (CHATS, {"assistant_only_loss": True, "padding_free": True}, [(1, 70)]),
    ],
)
@pytest.mark.filterwarnings("ignore:`label_smoothing_factor` is deprecated")
def test_fine_tuning(items, config, shapes):
    assert sorted(assert_steps_as_trl(network(tie_word_embeddings=True), items, config)) == shapes


def test_fine_tuning_adapters_in_half_precision():
    shapes = assert_steps_as_trl(network(), CHATS, {"bf16": True, "packing": True}, 0.05, peft_config=lora())
    assert shapes == [(1, 70)]


def test_fine_tuning_a_prompt():
    prompt = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    assert assert_steps_as_trl(network(), TEXTS, peft_config=prompt) == [(4, 9)]


def test_packing_needs_attention_that_keeps_items_apart():
    assert assert_steps_as_trl(network("bloom"), TEXTS, {"packing": True}) == [(4, 9)]


@pytest.mark.parametrize(
    ("items", "config", "shapes"),
    [
        (PAIRS, {}, [(8, 12)]),
        (
            CHAT_PAIRS,
            {"loss_type": ["ipo", "sft", "apo_down"], "loss_weights": [0.1, 1, 2], "ld_alpha": 0.5},
            [(8, 14)],
        ),
        (PAIRS, {"f_divergence_type": "js_divergence", "precompute_ref_log_probs": True}, [(8, 12)]),
        (PAIRS, {"padding_free": True}, [(1, 54)]),
        (PAIRS, {"max_length": 5}, [(8, 5)]),  # One prompt fills it.
        (PAIRS, {"use_weighting": True}, [(2, 5), (2, 6), (2, 8), (2, 12)]),
    ],
)
def test_preferences_with_a_reference_model(items, config, shapes):
    assert sorted(assert_steps_as_trl(network(), items, config, ref_model=network(seed=1))) == shapes


def test_preferences_with_adapters_as_the_reference():
    assert assert_steps_as_trl(network(), PAIRS, peft_config=lora()) == [(8, 12)]
    assert assert_steps_as_trl(get_peft_model(network(), lora()), PAIRS) == [(8, 12)]


def test_a_router_is_balanced_within_each_item():
    assert len(assert_steps_as_trl(experts(), TEXTS)) == 4
    assert len(assert_steps_as_trl(experts(), PAIRS, ref_model=experts(seed=1))) == 4


def test_sample_losses_reads_the_batches_of_trls_collators():
    private = {"max_norm": 1.0, "noise_multiplier": 1.0}
    for kind, items, options in (PrivateSFTTrainer, TEXTS, {}), (PrivateDPOTrainer, PAIRS, {"peft_config": lora()}):
        trainer = trainer_for(kind, network(), items, **private, **options)
        model, collate = trainer.model, partial(collated, trainer)
        alone = torch.stack([trainer.compute_loss(model, collate([item])) for item in trainer.train_dataset])
        torch.testing.assert_close(trainer.sample_losses(model, collate(list(trainer.train_dataset))), alone)


@pytest.mark.parametrize(
    ("kind", "items", "outlier", "config"),
    [
        (PrivateSFTTrainer, TEXTS, {"text": "l k " * 20}, {}),
        (PrivateSFTTrainer, TEXTS, {"text": "l k " * 20}, {"packing": True}),
        (PrivateSFTTrainer, TEXTS, {"text": ""}, {"packing": True}),
        (PrivateDPOTrainer, PAIRS, {"prompt": "a ", "chosen": "l k " * 20, "rejected": ""}, {"loss_type": "sft"}),
    ],
)
def test_a_neighbour_adds_its_own_clipped_gradient_and_no_more(kind, items, outlier, config):
    model, options = network(), {"max_norm": 0.1, "peft_config": lora()}
    together, without, alone = (
        step(kind, model, data, config, **options)[0] for data in ([outlier, *items[:3]], items[:3], [outlier])
    )
    assert without.norm() > 0.05 and alone.norm() <= 0.1 * (1 + 1e-4)
    assert (together - without - alone).norm() < 1e-5


def test_all_items_of_a_person_are_one_sample():
    for plain, private, items in (SFTTrainer, PrivateSFTTrainer, TEXTS), (DPOTrainer, PrivateDPOTrainer, PAIRS):
        gradients = gradients_alone(plain, network(), items, peft_config=lora())
        expected = clipped([g.unflatten(0, (2, 2)).mean(0) for g in gradients], "flat", 0.1)
        items = [item | {"author": index % 2} for index, item in enumerate(items)]
        found, _ = step(private, network(), items, max_norm=0.1, peft_config=lora(), user_column="author")
        assert (found - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize(("kind", "items"), [(PrivateSFTTrainer, TEXTS), (PrivateDPOTrainer, PAIRS)])
def test_logs_and_checkpoints_hold_no_statistic_of_the_training_data(kind, items, tmp_path):
    config = {"per_device_train_batch_size": 2, "max_steps": 3, "save_strategy": "steps", "save_steps": 3}
    options = {"max_norm": 1.0, "noise_multiplier": 1.0, "accountant": "rdp", "peft_config": lora()}
    trainer = trainer_for(kind, network(), items, config, **options)
    trainer.train()

    saved = json.loads((tmp_path / "out/checkpoint-3/trainer_state.json").read_text())
    logged = {key for entry in trainer.state.log_history + saved["log_history"] for key in entry}
    timings = {"train_runtime", "train_samples_per_second", "train_steps_per_second", "total_flos"}
    assert logged - timings == {"epsilon", "delta", "epoch", "step", "learning_rate"}
    assert saved["total_flos"] == saved["num_input_tokens_seen"] == 0
    assert (tmp_path / "out/checkpoint-3/privacy.json").is_file()

    held_out = trainer.evaluate(Dataset.from_list(items))
    assert held_out["eval_loss"] > 0 and held_out["eval_num_tokens"] == 0


@pytest.mark.parametrize(
    ("kind", "config", "name"),
    [
        (PrivateSFTTrainer, {"packing": True, "packing_strategy": "wrapped"}, "packing_strategy='wrapped'"),
        (PrivateSFTTrainer, {"packing": True, "packing_strategy": "bfd_split"}, "packing_strategy='bfd_split'"),
        (PrivateSFTTrainer, {"activation_offloading": True}, "activation_offloading"),
        (PrivateSFTTrainer, {"neftune_noise_alpha": 5.0}, "neftune_noise_alpha"),
        (PrivateDPOTrainer, {"loss_type": ["sigmoid", "aot"]}, "loss_type='aot'"),
        (PrivateDPOTrainer, {"loss_type": "aot_unpaired"}, "loss_type='aot_unpaired'"),
    ],
)
def test_options_are_refused_by_name(kind, config, name, monkeypatch):
    monkeypatch.setattr("trl.trainer.sft_trainer.get_act_offloading_ctx_manager", lambda model: None)  # It needs a GPU.
    items = TEXTS if kind is PrivateSFTTrainer else PAIRS
    with pytest.raises(UnsupportedError, match=name):
        trainer_for(kind, network(), items, config, max_norm=1.0, noise_multiplier=1.0, peft_config=lora())


def test_an_own_compute_loss_is_refused():
    class Own(PrivateSFTTrainer):
        def compute_loss(self, *args, **kwargs):
            return 2 * super().compute_loss(*args, **kwargs)

    with pytest.raises(UnsupportedError, match="sample_losses"):
        trainer_for(Own, network(), TEXTS, max_norm=1.0, noise_multiplier=1.0)
