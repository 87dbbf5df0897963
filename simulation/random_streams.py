"""Independent random streams, so that the draws for one purpose do not affect another's."""

from enum import IntEnum

import numpy as np


class RandomStream(IntEnum):
    """The ids of the streams. Seeded results depend on them, so add new ids and change none."""

    SPLIT = 1
    QUALIFICATION = 2
    RESAMPLE = 3
    TRAINING = 4
    AGENTS = 5
    PRIOR = 6
    BOOTSTRAP = 7
    LOTTERY = 8
    FOLDS = 9
    COST = 10
    RATE = 11
    POLICY = 12
    LEAK = 13
    TRACE = 14
    SET_ASIDE = 15
    NETWORK = 16
    DRIVERS = 30

    def create_generator(self, seed: int, replicate: int, *subkeys: int) -> np.random.Generator:
        """Create the generator for `seed` and `replicate`. `subkeys` select a substream."""
        return np.random.default_rng(
            np.random.SeedSequence(seed, spawn_key=(self, replicate, *subkeys))
        )
