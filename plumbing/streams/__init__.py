"""Training and validating on data that cannot be indexed. A fork without streams may delete this folder."""

from plumbing.streams.training import TrainingStream
from plumbing.streams.validation import ValidationStream

__all__ = ["TrainingStream", "ValidationStream"]
