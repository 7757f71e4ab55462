"""The networks under test. 3C3D and All-CNN-C have the shapes used in the BackPACK paper."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def mlp() -> nn.Module:
    widths = [784, 1024, 512, 256]
    hidden = [layer for sizes in pairwise(widths) for layer in (nn.Linear(*sizes), nn.ReLU())]
    return nn.Sequential(*hidden, nn.Linear(widths[-1], 10))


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


class DistilGPT2(nn.Module):
    """The pretrained model, with its tied head, behind the interface of `Decoder`."""

    def __init__(self):
        from transformers import GPT2LMHeadModel, logging

        super().__init__()
        logging.disable_progress_bar()
        # Opacus needs training mode, and values can only be compared without dropout.
        no_dropout = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
        self.gpt2 = GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2", **no_dropout).train()
        for parameter in self.parameters():
            parameter.data = parameter.data.clone()  # A mapped file would count towards the first step's memory.

    def forward(self, ids: Tensor) -> Tensor:
        return self.gpt2(ids, position_ids=positions_of(ids), use_cache=False).logits.flatten(0, 1)
