"""Training and validating on data that cannot be indexed. A fork without streams may delete this folder."""

from plumbing.data.streams.stream import Stream

__all__ = ["Stream"]
