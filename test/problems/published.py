"""Hugging Face models, tiny and built from configs, with the loss that they compute themselves."""

import torch

from test.problems.base import Problem, labels, problem

N = 3
WIDTHS = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 2}
TOKENS = {"vocab_size": 5, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}


def published(architecture, inputs, adapt=lambda model: model, **config):
    import transformers  # Seconds of importing, which the other problems need not wait for.

    def run(p):
        output = p.model(**p.inputs)
        return [output.logits], output.loss

    kind = getattr(transformers, architecture)
    model = adapt(kind(kind.config_class(**config))).eval()
    return Problem(model, inputs, run=run, n=N, tolerance=2e-4)  # They cast to float32 inside.


def text():
    mask = torch.arange(3) < torch.tensor([[3], [2], [3]])
    ids = torch.randint(1, 5, (N, 3)) * mask
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}


def images(size):
    return {"pixel_values": torch.randn(N, 2, size, size), "labels": labels(N)}


@problem
def gpt2():
    return published("GPT2LMHeadModel", text(), n_embd=4, n_layer=1, n_head=2, n_positions=4, n_inner=4, **TOKENS)


@problem
def gpt2_classifier_on_the_last_token():
    config = {"n_embd": 4, "n_layer": 1, "n_head": 2, "n_positions": 4, "n_inner": 4, "num_labels": 3}
    return published("GPT2ForSequenceClassification", text() | {"labels": labels(N)}, **config, **TOKENS)


@problem
def llama():
    return published("LlamaForCausalLM", text(), **WIDTHS, **TOKENS, num_key_value_heads=1, tie_word_embeddings=True)


@problem
def llama_with_lora():
    from peft import LoraConfig, get_peft_model

    def adapt(model):
        return get_peft_model(model, LoraConfig(r=2, target_modules=["q_proj", "v_proj"]))

    return published("LlamaForCausalLM", text(), adapt, **WIDTHS, **TOKENS, num_key_value_heads=1)


@problem
def mixtral():
    """Its experts are the slices of one parameter."""
    config = {"num_key_value_heads": 1, "num_local_experts": 3, "experts_implementation": "eager"}
    return published("MixtralForCausalLM", text(), **WIDTHS, **TOKENS, **config)


@problem
def bert():
    inputs = text() | {"labels": labels(N)}
    return published(
        "BertForSequenceClassification", inputs, **WIDTHS, **TOKENS, max_position_embeddings=4, num_labels=3
    )


@problem
def t5():
    config = {"d_model": 4, "d_kv": 2, "d_ff": 4, "num_layers": 1, "num_heads": 2, "relative_attention_num_buckets": 4}
    return published("T5ForConditionalGeneration", text(), **config, decoder_start_token_id=0, vocab_size=5)


@problem
def vit():
    config = {"image_size": 4, "patch_size": 2, "num_channels": 2, "num_labels": 3}
    return published("ViTForImageClassification", images(4), **WIDTHS, **config)


@problem
def resnet():
    config = {"embedding_size": 2, "hidden_sizes": [2, 3], "depths": [1, 1], "layer_type": "basic", "num_labels": 3}
    return published("ResNetForImageClassification", images(8), num_channels=2, **config)
