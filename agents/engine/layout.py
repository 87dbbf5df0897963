"""Offsets and limits that all stages share."""

# One row of the table of tiles.
FIRST_AGENT, AGENT_COUNT, GROUP, TILE_FIELDS = range(4)

SCRATCH_ROWS = 7  # besides one for each candidate
MAX_CANDIDATES = 16  # a GPU thread holds a number for each, for each of its agents, in registers
MIN_NOISE = 1e-4  # in sd: float32 cannot resolve a steeper acceptance curve
