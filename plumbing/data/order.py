"""Which example stands at each position of a run. It follows from the seed, and stored runs rest on it."""

import math
from functools import lru_cache

import numpy as np

ORDER_BLOCK = 8192


def scramble(x: np.ndarray) -> np.ndarray:
    """Mixes the bits of 64-bit integers, with SplitMix64's constants."""
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return x ^ (x >> 31)


@lru_cache(maxsize=2)
def order_block(seed: int, length: int, block: int) -> list[int]:
    """The examples at one block of positions, in an endless row of shuffled epochs.

    A Feistel network shuffles a square that covers the dataset, and is applied again to whatever lands outside.
    No whole permutation is ever built, so every size and every step cost the same.
    """
    positions = np.arange(block * ORDER_BLOCK, (block + 1) * ORDER_BLOCK, dtype=np.uint64)
    epochs, indices = np.divmod(positions, length)
    keys = scramble(scramble(epochs + 1) + seed % 2**64)
    side = math.isqrt(length) // 2 * 2 + 2  # an odd side would reach only half of the orders
    outside = np.ones(ORDER_BLOCK, dtype=bool)
    while outside.any():
        key = keys[outside]
        left, right = np.divmod(indices[outside], side)
        for turn in range(8):
            left, right = right, (left + scramble(key + right * 8 + turn) % side) % side
        indices[outside] = left * side + right
        outside = indices >= length
    return indices.tolist()


def examples_at(seed: int, length: int, start: int, count: int) -> list[int]:
    examples: list[int] = []
    while len(examples) < count:
        block, offset = divmod(start + len(examples), ORDER_BLOCK)
        examples += order_block(seed, length, block)[offset : offset + count - len(examples)]
    return examples
