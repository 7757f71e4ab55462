"""curvext for Hugging Face's `Trainer`."""

from curvext.integrations.transformers._monitor import MonitorCallback
from curvext.integrations.transformers._trainer import PrivateTrainer

__all__ = ["MonitorCallback", "PrivateTrainer"]
