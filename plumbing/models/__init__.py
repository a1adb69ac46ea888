"""Making a model ready, and looking at it without changing it."""

from plumbing.models.evaluating import evaluating, snapshot
from plumbing.models.first_weights import load_first_weights, load_some
from plumbing.models.half_weights import widen_half_weights
from plumbing.models.preparing import optimized_parameters, prepare_model
