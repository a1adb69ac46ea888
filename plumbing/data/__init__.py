"""Examples on their way to the loop: their order, their readers and the batches."""

from plumbing.data.lockstep import in_lockstep
from plumbing.data.sources import MicroBatch, first_examples
from plumbing.data.splits import Splits, open_splits
