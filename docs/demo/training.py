"""The data, the network and an ordinary training loop. Nothing here knows of curvext."""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from tqdm import trange

BATCH_SIZE = 128


def digits():
    """Return images and labels for training, then for testing."""
    data = load_digits()
    x, y = torch.tensor(data.images[:, None] / 16, dtype=torch.float32), torch.tensor(data.target)
    train, test = torch.randperm(len(x)).split(12 * BATCH_SIZE)
    return (x[train], y[train]), (x[test], y[test])


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv1, self.norm1 = nn.Conv2d(width, width, 3, padding=1, bias=False), nn.GroupNorm(4, width)
        self.conv2, self.norm2 = nn.Conv2d(width, width, 3, padding=1, bias=False), nn.GroupNorm(4, width)

    def forward(self, x):
        return F.relu(x + self.norm2(self.conv2(F.relu(self.norm1(self.conv1(x))))))


class ResidualNet(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.stem = nn.Conv2d(1, width, 3, padding=1)
        self.block1, self.block2 = Block(width), Block(width)
        self.head = nn.Linear(4 * width, 10)

    def forward(self, x):
        x = F.max_pool2d(self.block1(F.relu(self.stem(x))), 2)
        return self.head(F.avg_pool2d(self.block2(x), 2).flatten(1))


def train(model, x, y, epochs):
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, epochs=epochs, steps_per_epoch=len(x) // BATCH_SIZE)
    for _ in trange(epochs, desc="Training", unit="epoch"):
        for batch in torch.randperm(len(x)).split(BATCH_SIZE):
            optimizer.zero_grad()
            F.cross_entropy(model(x[batch]), y[batch]).backward()
            optimizer.step()
            schedule.step()
