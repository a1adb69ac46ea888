"""Training and validating on data that cannot be indexed."""

from plumbing.data.streams.stream import Stream
