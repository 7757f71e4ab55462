"""The neighbour test over the families of `transformers`: one private step, with and without a hostile record.

    python -m benchmarks.neighbours [FAMILY ...]

Each family is built tiny, with random weights and no dropout. One line gives how far the hostile record moves the sum,
in multiples of `max_norm`, how far the sum is from that of the records' own clipped gradients, and the number of
batches that the five records took.
"""

import copy
import sys
import tempfile
import warnings
from contextlib import suppress
from typing import NamedTuple
from unittest.mock import patch

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence
from transformers.models.auto import modeling_auto

from curvext.integrations.transformers import PrivateTrainer
from curvext.privacy import PrivacyEngine

BOUND, VOCABULARY, LENGTHS, HOSTILE_LENGTH = 0.01, 64, (6, 9, 12, 9), 30
TASKS = {
    "seq2seq": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "causal": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "classes": modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    "answers": modeling_auto.MODEL_FOR_QUESTION_ANSWERING_MAPPING_NAMES,
    "masked": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
}
SETTINGS = {
    value: names.split()
    for value, names in {
        VOCABULARY: "vocab_size src_vocab_size tgt_vocab_size decoder_vocab_size vocab_size_per_layer_input",
        16: """hidden_size n_embd d_model dim emb_dim embedding_size word_embed_proj_dim intermediate_size d_ff d_inner
            n_inner ffn_dim dff hidden_dim encoder_ffn_dim decoder_ffn_dim moe_intermediate_size ffn_hidden_size
            shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size pooler_hidden_size
            intermediate_size_mlp attention_hidden_size lru_width true_hidden_size intra_bottleneck_size
            input_embedding_size output_embedding_size""",
        8: """head_dim d_kv d_head kv_channels kv_lora_rank q_lora_rank v_head_dim qk_rope_head_dim qk_nope_head_dim
            linear_key_head_dim linear_value_head_dim mamba_d_head mamba_d_state state_size chunk_size mamba_chunk_size
            hidden_size_per_layer_input""",
        4: "num_experts num_local_experts n_routed_experts moe_num_experts mamba_n_heads rotary_dim attention_window",
        2: """num_hidden_layers n_layer n_layers num_layers num_decoder_layers encoder_layers decoder_layers n_head
            num_attention_heads n_heads num_heads num_key_value_heads encoder_attention_heads decoder_attention_heads
            num_experts_per_tok moe_k linear_num_key_heads linear_num_value_heads eos_token_id""",
        1: "bos_token_id decoder_start_token_id first_k_dense_replace n_group topk_group n_groups mamba_n_groups",
        0: "pad_token_id pad_index num_kv_shared_layers",
        0.2: "initializer_range init_std",
    }.items()
}


class Outcome(NamedTuple):
    moved: float
    error: float
    batches: int

    @property
    def holds(self) -> bool:
        return self.moved <= 1.01 and self.error < 1e-3


def tiny_settings(config: transformers.PreTrainedConfig) -> dict:
    present = vars(config) | ({"decoder_start_token_id": 1} if config.is_encoder_decoder else {})
    found = {name: value for value, names in SETTINGS.items() for name in names if name in present}
    for name, value in present.items():
        if isinstance(value, float) and any(word in name for word in ("drop", "jitter")):
            found[name] = 0.0
        elif isinstance(value, list) and name.endswith(("layer_types", "block_type", "block_types")) and value:
            found[name] = [value[0], next((kind for kind in value if kind != value[0]), value[0])]
        elif isinstance(value, transformers.PreTrainedConfig):
            found[name] = {"model_type": value.model_type, **tiny_settings(value)}
    return found


def build(family: str, task: str, **options) -> torch.nn.Module:
    name = TASKS[task][family]
    kind = getattr(transformers, name if isinstance(name, str) else name[0])
    config = kind.config_class(**tiny_settings(kind.config_class()) | options)
    with torch.device("meta"):
        if sum(p.numel() for p in kind(copy.deepcopy(config)).parameters()) > 3e6:
            raise ValueError("It does not shrink.")
    torch.manual_seed(0)
    return kind(config).float().train()


def record(task: str, length: int) -> dict:
    ids = torch.cat([torch.randint(3, VOCABULARY, (length - 1,)), torch.tensor([2])])
    if task == "answers":
        return {"input_ids": ids, "start_positions": ids[0] % 3, "end_positions": ids[1] % 3 + 3}
    return {"input_ids": ids, "labels": {"classes": ids[0] % 2, "seq2seq": ids[1 : length // 2 + 2]}.get(task, ids)}


def collator(side: str):
    def collate(items: list[dict]) -> dict:
        items = [item | {"attention_mask": torch.ones_like(item["input_ids"])} for item in items]
        return {
            key: pad_sequence([item[key] for item in items], True, -100 * (key == "labels"), side)
            if value.ndim
            else torch.stack([item[key] for item in items])
            for key, value in items[0].items()
        }

    return collate


def trainable(model: torch.nn.Module) -> list[torch.Tensor]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def own_clipped_gradient(model: torch.nn.Module, item: dict) -> torch.Tensor:
    model = copy.deepcopy(model)
    model.config.use_cache = False  # As a trainer sets it.
    loss = model(**collator("right")([item])).loss
    gradient = torch.cat([g.flatten() for g in torch.autograd.grad(loss, trainable(model), materialize_grads=True)])
    return gradient * (BOUND / gradient.norm()).clamp(max=1)


def private_sum(model: torch.nn.Module, items: list[dict], side: str, **options) -> tuple[torch.Tensor, int]:
    """Return the sum in one step without noise, and the number of batches that it came from."""
    model, found = copy.deepcopy(model), []

    class Keep(transformers.TrainerCallback):
        def on_optimizer_step(self, *args, **kwargs):
            found.append(len(items) * torch.cat([p.grad.flatten() for p in trainable(model)]))

    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder, len(items), max_steps=1, optim="sgd", save_strategy="no", use_cpu=True, disable_tqdm=True
        )
        options |= {"callbacks": [Keep()], "max_norm": BOUND, "noise_multiplier": 0.0}
        trainer = PrivateTrainer(model, arguments, collator(side), items, **options)
        trainer.remove_callback(transformers.PrinterCallback)
        with patch.object(PrivacyEngine, "_add", autospec=True, side_effect=PrivacyEngine._add) as add:
            trainer.train()
    return found[0], add.call_count


def neighbours(model: torch.nn.Module, task: str, side: str = "right", is_first: bool = True, **options) -> Outcome:
    items, hostile = [record(task, length) for length in LENGTHS], record(task, HOSTILE_LENGTH)
    more = [hostile, *items] if is_first else [*items, hostile]
    expected = sum(own_clipped_gradient(model, item) for item in more)
    (without, _), (found, batches) = (private_sum(model, each, side, **options) for each in (items, more))
    return Outcome(float((found - without).norm() / BOUND), float((found - expected).norm() / BOUND), batches)


def usable(family: str, task: str) -> torch.nn.Module | None:
    """Return the model if it can be built, and gives a record the same gradient twice."""
    with suppress(Exception):
        model, item = build(family, task), record(task, HOSTILE_LENGTH)
        if (own_clipped_gradient(model, item) - own_clipped_gradient(model, item)).norm() < 1e-5 * BOUND:
            return model
    return None


def main(families: list[str]) -> None:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    for number, family in enumerate(families or sorted({family for names in TASKS.values() for family in names})):
        tasks = [task for task, names in TASKS.items() if family in names]
        if "masked" in tasks and "causal" in tasks:  # An encoder, which can also be set up as a decoder.
            tasks.remove("causal")
        task, model = next(((task, model) for task in tasks if (model := usable(family, task))), ("", None))
        if model is None:
            print(f"{family:30} not built", flush=True)
            continue
        try:
            found = neighbours(model, task, ("right", "left")[number % 2], is_first=number % 4 < 2)
            verdict = f"moved {found.moved:.3f}  error {found.error:.0e}  batches {found.batches}"
            verdict += "" if found.holds else "  FAILED"
        except Exception as error:
            verdict = f"RAISED {type(error).__name__}: {str(error)[:200]!r}"
        print(f"{family:30} {task:8} {verdict}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
