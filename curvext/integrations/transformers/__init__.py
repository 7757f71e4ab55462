"""curvext for Hugging Face's `Trainer`."""

from curvext.integrations.transformers._trainer import PrivateTrainer

__all__ = ["PrivateTrainer"]
