"""The data of BackPACK's examples. It needs torchvision, which curvext does not install."""

from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from torchvision import datasets, transforms  # type: ignore[import-not-found, import-untyped, unused-ignore]

__all__ = ["get_mnist_dataloader", "load_mnist_dataset", "load_one_batch_mnist"]

_MEAN, _DEVIATION = 0.1307, 0.3081  # Of the training set's pixels.


def load_mnist_dataset() -> Dataset:
    """Return MNIST's training set with standardized pixels. The first call downloads it to `./data`."""
    standardize = transforms.Compose([transforms.ToTensor(), transforms.Normalize([_MEAN], [_DEVIATION])])
    return datasets.MNIST("data", transform=standardize, download=True)


def get_mnist_dataloader(batch_size: int = 64, shuffle: bool = True) -> DataLoader:
    """Return a loader of `load_mnist_dataset()`."""
    return DataLoader(load_mnist_dataset(), batch_size, shuffle)


def load_one_batch_mnist(batch_size: int = 64, shuffle: bool = True, flat: bool = False) -> tuple[Tensor, Tensor]:
    """Return images `[N, 1, 28, 28]`, or `[N, 784]` if `flat`, and their labels `[N]`."""
    images, labels = next(iter(get_mnist_dataloader(batch_size, shuffle)))
    return images.flatten(1) if flat else images, labels
