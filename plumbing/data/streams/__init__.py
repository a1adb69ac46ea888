"""Training and validating on data that cannot be indexed. A fork without streams may delete this folder."""

from plumbing.data.streams.training import TrainingStream
from plumbing.data.streams.validation import ValidationStream

__all__ = ["TrainingStream", "ValidationStream"]
