"""Counter-based random numbers, which depend only on the round's key and the agent's index."""

import hashlib
from functools import lru_cache

from fairveil.agents.engine.dtypes import HALF, Real, f32, u32

# MurmurHash3's finaliser constants.
FIRST_MULTIPLIER, SECOND_MULTIPLIER = u32(0x85EBCA6B), u32(0xC2B2AE35)
DRAW_STEP = f32(2.0**-23)
MAX_AGENTS = 2**32

RoundKey = tuple[int, int]


@lru_cache(maxsize=4096)
def compute_round_key(seed: int, replicate: int, round_index: int) -> RoundKey:
    """Return two 32-bit words, which every regime of a replicate shares in that round."""
    digest = hashlib.blake2b(b"%d %d %d" % (seed, replicate, round_index), digest_size=8).digest()
    return divmod(int.from_bytes(digest), 2**32)


def hash_word(word: Real) -> Real:
    """Return a well-mixed permutation of the 32-bit `word`."""
    first = u32(u32(word ^ (word >> u32(16))) * FIRST_MULTIPLIER)
    second = u32(u32(first ^ (first >> u32(13))) * SECOND_MULTIPLIER)
    return u32(second ^ (second >> u32(16)))


def draw_uniform(agent: Real, low_key: Real, high_key: Real) -> Real:
    """Return a draw strictly between 0 and 1, so that a certain decision stays certain."""
    word = hash_word(u32(hash_word(u32(agent ^ low_key)) ^ high_key))
    return (f32(u32(word >> u32(9))) + HALF) * DRAW_STEP
