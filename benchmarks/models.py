"""The networks under test, all with random weights. 3C3D and All-CNN-C have the shapes used in the BackPACK paper."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def mlp() -> nn.Module:
    widths = [784, 1024, 512, 256]
    hidden = [layer for sizes in pairwise(widths) for layer in (nn.Linear(*sizes), nn.ReLU())]
    return nn.Sequential(*hidden, nn.Linear(widths[-1], 10))


def small_mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 10))


def bags(vocabulary: int) -> nn.Module:
    return nn.Sequential(nn.EmbeddingBag(vocabulary, 32), nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 10))


class Recurrent(nn.Module):
    """Classifies a sequence by the last state of two LSTM layers."""

    def __init__(self, vocabulary: int):
        super().__init__()
        self.embed, self.head = nn.Embedding(vocabulary, 128), nn.Linear(256, 10)
        self.lstm = nn.LSTM(128, 256, num_layers=2, batch_first=True)

    def forward(self, ids: Tensor) -> Tensor:
        return self.head(self.lstm(self.embed(ids))[0][:, -1])


def net_3c3d() -> nn.Module:
    convolutions = [nn.Conv2d(3, 64, 5), nn.Conv2d(64, 96, 3), nn.Conv2d(96, 128, 3, padding=1)]
    features = [layer for conv in convolutions for layer in (conv, nn.ReLU(), nn.MaxPool2d(3, 2, 1))]
    head = [nn.Linear(1152, 512), nn.ReLU(), nn.Linear(512, 256), nn.ReLU(), nn.Linear(256, 10)]
    return nn.Sequential(*features, nn.Flatten(), *head)


def all_cnn_c() -> nn.Module:
    convolutions = [
        nn.Conv2d(3, 96, 3, padding=1),
        nn.Conv2d(96, 96, 3, padding=1),
        nn.Conv2d(96, 96, 3, stride=2, padding=1),
        nn.Conv2d(96, 192, 3, padding=1),
        nn.Conv2d(192, 192, 3, padding=1),
        nn.Conv2d(192, 192, 3, stride=2, padding=1),
        nn.Conv2d(192, 192, 3),
        nn.Conv2d(192, 192, 1),
        nn.Conv2d(192, 100, 1),
    ]
    features = [layer for conv in convolutions for layer in (conv, nn.ReLU())]
    return nn.Sequential(*features, nn.AvgPool2d(6), nn.Flatten())


class Residual(nn.Module):
    def __init__(self, c_in: int, c_out: int, stride: int):
        super().__init__()
        self.conv1 = nn.Conv2d(c_in, c_out, 3, stride, 1, bias=False)
        self.norm1 = nn.GroupNorm(8, c_out)
        self.conv2 = nn.Conv2d(c_out, c_out, 3, 1, 1, bias=False)
        self.norm2 = nn.GroupNorm(8, c_out)
        self.skip = nn.Identity() if stride == 1 else nn.Conv2d(c_in, c_out, 1, stride, bias=False)
        self.relu1, self.relu2 = nn.ReLU(), nn.ReLU()  # BackPACK's converter cannot handle `F.relu`.

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.relu1(self.norm1(self.conv1(x)))
        return self.relu2(self.norm2(self.conv2(hidden)) + self.skip(x))


def resnet() -> nn.Module:
    blocks = [Residual(32, 32, 1), Residual(32, 64, 2), Residual(64, 128, 2), Residual(128, 256, 2)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(256, 10)]
    return nn.Sequential(nn.Conv2d(3, 32, 3, padding=1), *blocks, *head)


def positions_of(ids: Tensor) -> Tensor:
    """One row of positions per sample: hook-based peers cannot follow a row that is broadcast."""
    return torch.arange(ids.shape[1], device=ids.device).repeat(ids.shape[0], 1)


class DecoderBlock(nn.Module):
    def __init__(self, width: int, heads: int):
        super().__init__()
        self.heads = heads
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.proj = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        batch, tokens, width = x.shape
        q, k, v = self.qkv(self.norm1(x)).view(batch, tokens, 3, self.heads, -1).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.proj(attended.transpose(1, 2).reshape(batch, tokens, width))
        return x + self.down(F.gelu(self.up(self.norm2(x))))


class Decoder(nn.Module):
    """A causal transformer with logits of shape `[batch * tokens, vocabulary]`."""

    def __init__(self, tokens: int, vocabulary: int = 4096, width: int = 384, depth: int = 4, heads: int = 6):
        super().__init__()
        self.token, self.position = nn.Embedding(vocabulary, width), nn.Embedding(tokens, width)
        self.blocks = nn.Sequential(*(DecoderBlock(width, heads) for _ in range(depth)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, vocabulary, bias=False)

    def forward(self, ids: Tensor) -> Tensor:
        x = self.blocks(self.token(ids) + self.position(positions_of(ids)))
        return self.head(self.norm(x)).flatten(0, 1)


class Logits(nn.Module):
    """A Hugging Face model that returns its logits as `[rows, classes]`."""

    def __init__(self, inner: nn.Module):
        super().__init__()
        self.inner = inner

    def forward(self, inputs: Tensor) -> Tensor:
        return self.inner(inputs).logits.flatten(0, -2)


class DistilGPT2(Logits):
    """The architecture of `distilbert/distilgpt2`, with its tied head."""

    def __init__(self):
        from transformers import GPT2Config, GPT2LMHeadModel

        # Opacus needs training mode, and values can only be compared without dropout.
        config = GPT2Config(n_layer=6, attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0, use_cache=False)
        super().__init__(GPT2LMHeadModel(config))

    def forward(self, ids: Tensor) -> Tensor:
        return self.inner(ids, position_ids=positions_of(ids)).logits.flatten(0, 1)


def language_model(family: str, vocabulary: int, width: int, depth: int, rank: int | None = None) -> nn.Module:
    """With a `rank`, only LoRA adapters on the linear layers are trained."""
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": depth}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    tokens = {"vocab_size": vocabulary, "bos_token_id": 0, "eos_token_id": 1}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, use_cache=False, **sizes, **heads, **tokens))
    if rank:
        from peft import LoraConfig, get_peft_model

        # peft starts one matrix of each adapter at zero, which would leave the other without a gradient.
        model = get_peft_model(model, LoraConfig(r=rank, target_modules="all-linear", init_lora_weights=False))
    return Logits(model).train()


def mobilenet() -> nn.Module:
    """In evaluation mode, so that batch norm does not mix the samples."""
    from transformers import MobileNetV2Config, MobileNetV2ForImageClassification

    return Logits(MobileNetV2ForImageClassification(MobileNetV2Config(num_labels=10, initializer_range=0.15))).eval()
