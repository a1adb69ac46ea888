"""--cuda-graphs. A fork that does without may delete this folder."""

from plumbing.step.graphs.replay import graphed

__all__ = ["graphed"]
