"""Making a model ready, and looking at it without changing it."""

from plumbing.models.evaluating import evaluating
from plumbing.models.first_weights import load_first_weights, load_some
from plumbing.models.guards import Guards
from plumbing.models.half_weights import mixes_types, widen_half_weights
from plumbing.models.kinds import Average, Scheduler
from plumbing.models.preparing import optimized_parameters, prepare_model
from plumbing.models.rates import peak_rate, scheduled_optimizers
from plumbing.models.snapshots import snapshot
from plumbing.models.zeros import muting_if_empty, zero_loss
