"""Tests a fork by comparing short runs that must agree. A fork may delete this folder."""

from plumbing.verify.gaps import checkpoints, distance, weights
from plumbing.verify.rows import judge, processes, resumed
from plumbing.verify.runs import Runs
