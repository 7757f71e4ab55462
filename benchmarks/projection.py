"""Projected time and memory on an H100, in bfloat16, as multiples of a plain step. Nothing here is measured.

    python -m benchmarks.projection

The figures are worked out from the kernels that a step launches on the tests' stand-in device, which needs a C++
compiler. They do not depend on this machine's speed.
"""

import argparse
import ctypes
import gc
from collections.abc import Callable
from functools import cache, partial

import torch
import torch.nn.functional as F
import transformers
from opacus import GradSampleModule
from opacus.optimizers import DPOptimizer
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

import curvext
from benchmarks.roofline import DEVICE, LARGE, Roofline
from benchmarks.table import markdown
from curvext.extensions import KFAC, BatchL2Grad
from curvext.privacy import PrivacyEngine
from test.standin import like_cuda

COLUMNS = {"norms": "Gradient norms", "kfac": "KFAC", "private": "Private step", "opacus": "Opacus's private step"}
EXTENSIONS = {"norms": BatchL2Grad, "kfac": KFAC}
_M_MMAP_THRESHOLD = -3


def llama(samples: int, tokens: int, rank: int | None = None) -> tuple[nn.Module, Tensor]:
    """The sizes of Llama 3.2 1B."""
    sizes = {"vocab_size": 128_256, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8}
    config = transformers.LlamaConfig(**sizes, **heads, tie_word_embeddings=True, use_cache=False)
    model = transformers.LlamaForCausalLM(config)
    if rank:
        model = get_peft_model(model, LoraConfig(r=rank, target_modules="all-linear"))
    return model, torch.empty(samples, tokens, dtype=torch.long)


def vit() -> tuple[nn.Module, Tensor]:
    model = transformers.ViTForImageClassification(transformers.ViTConfig(num_labels=1000))
    return model, torch.empty(256, 3, 224, 224, dtype=torch.bfloat16)


def resnet() -> tuple[nn.Module, Tensor]:
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000))
    return model.eval(), torch.empty(256, 3, 224, 224, dtype=torch.bfloat16)


WORKLOADS = {
    "llama": partial(llama, 4, 2048),
    "llama_lora": partial(llama, 4, 2048, rank=16),
    "vit": vit,
    "resnet50": resnet,
}


def build(workload: str) -> tuple[nn.Module, Tensor, Tensor]:
    """Return the model, the inputs and the labels on the stand-in."""
    with torch.device("meta"):
        model, like = WORKLOADS[workload]()
    model.to(torch.bfloat16).to_empty(device=DEVICE)
    model.tie_weights()
    for tensor in model.state_dict().values():
        tensor.fill_(1)
    for buffer in model.buffers():
        buffer.fill_(1)
    if like.is_floating_point():
        return model, torch.empty_like(like, device=DEVICE), torch.randint(1000, like.shape[:1]).to(DEVICE)
    ids = torch.randint(model.config.vocab_size, like.shape).to(DEVICE)
    return model, ids, ids


def prepare(workload: str, job: str) -> Callable[[], list]:
    """Return a step, which returns its results. `job` is a column, or "backward" or "training" for a plain step."""
    model, inputs, labels = build(workload)
    trainable = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(trainable)
    if job == "private":
        sizes = {"batch_size": len(inputs), "dataset_size": 10**6}
        backward = PrivacyEngine(model, optimizer, max_norm=1.0, noise_multiplier=1.0, **sizes).backward
    elif job == "opacus":
        model = GradSampleModule(model)
        optimizer = DPOptimizer(optimizer, noise_multiplier=1.0, max_grad_norm=1.0, expected_batch_size=len(inputs))
    elif job in EXTENSIONS:
        extension = EXTENSIONS[job]()
        curvext.extend(model)

    def loss(reduction: str = "mean") -> Tensor:
        return F.cross_entropy(model(inputs).logits.float().flatten(0, -2), labels.flatten(), reduction=reduction)

    def step() -> list:
        optimizer.zero_grad(set_to_none=True)
        if job in EXTENSIONS:
            value = loss()
            with curvext.extract(extension):
                value.backward()
            return [vars(p).pop(extension.savefield) for p in trainable]
        if job == "private":
            backward(loss("none").view(len(inputs), -1).mean(1))
        else:
            loss().backward()
        if job != "backward":
            optimizer.step()
        return []

    return step


@cache
def project(workload: str, job: str) -> Roofline:
    """Price the third step. Its peak includes the weights, and leaves out the results."""
    gc.collect()
    with Roofline() as roofline:
        step = prepare(workload, job)
        step()
        step()
        roofline.restart()
        results = sum(tensor.nbytes for tensor in tree_leaves(step()))
    roofline.peak_bytes -= results
    return roofline


def cell(workload: str, job: str, kernels: int) -> str:
    plain = project(workload, "backward" if job in EXTENSIONS else "training")
    try:
        own = project(workload, job)
    except Exception as error:  # A peer may refuse a model.
        print(f"{workload}, {job}: {error!r:.200}")
        return "✗ error"
    for label, seconds in (own.kernels - plain.kernels).most_common(kernels):
        print(f"{workload}, {job}: {seconds / plain.seconds:+.2f} {label}")
    return f"{own.seconds / plain.seconds:.2f}× · {own.peak_bytes / plain.peak_bytes:.2f}×"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workload", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--column", nargs="+", choices=COLUMNS, default=list(COLUMNS))
    parser.add_argument("--kernels", type=int, default=0, help="show this many of the kernels that add most time")
    arguments = parser.parse_args()
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, LARGE)  # Large tensors get fresh pages, which cost nothing untouched.
    with like_cuda():
        lines = [
            [workload, *(cell(workload, job, arguments.kernels) for job in arguments.column)]
            for workload in arguments.workload
        ]
    print(markdown(["Workload", *(COLUMNS[job] for job in arguments.column)], lines))


if __name__ == "__main__":
    main()
