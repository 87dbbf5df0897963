"""The default PFA round without fairveil, as a baseline for its throughput.

    python benchmarks/baseline.py numpy|jax|cupy|mesa|constrained|network [AGENTS]

Prints agent-rounds per second. The workload is the default `pfa` round: two groups, four
candidates, best response, a noisy decision, the belief update and the round's statistics.
`constrained` is that round in JAX for copies of 15,000 rows, each with 16 actions to select from.
`network` is `jax` with every agent also learning from 8 random neighbours.
"""

# A length check in zip would slow the inner loops.
# ruff: noqa: B905

import math
import sys
import time

import numpy as np

THRESHOLDS = [(0.0, 0.0), (0.2, -0.52), (0.08, -0.11), (-0.02, 0.15)]
TRUE_CANDIDATE, NOISE, QUADRATIC_COST, LEARNING_RATE, GRID_SIZE = 1, 0.1, 4.0, 0.5, 12
GRID_STEP = math.sqrt(1 / QUADRATIC_COST) / (GRID_SIZE - 1)


def compute_best_response(xp, score, group, beliefs):
    """Return the best move, and each candidate's acceptance probability after it.

    A grid search is followed by three Newton steps. `xp` is the array namespace.
    """
    move = xp.zeros_like(score)
    best_utility, group_index = move - 1, move + group
    odds = [
        xp.exp(xp.minimum((a + (b - a) * group_index - score) / NOISE, 60)) for a, b in THRESHOLDS
    ]
    for trial_move in (GRID_STEP * k for k in range(GRID_SIZE)):
        odds_factor = math.exp(-trial_move / NOISE)
        utility = (
            sum(b / (1 + o * odds_factor) for b, o in zip(beliefs, odds))
            - QUADRATIC_COST * trial_move**2
        )
        move, best_utility = (
            move + (utility > best_utility) * (trial_move - move),
            xp.maximum(utility, best_utility),
        )
    for _ in range(3):
        odds_factor = xp.exp(-move / NOISE)
        probabilities = [1 / (1 + o * odds_factor) for o in odds]
        slopes = [b * p * (1 - p) / NOISE for b, p in zip(beliefs, probabilities)]
        gradient = sum(slopes) - 2 * QUADRATIC_COST * move
        curvature = (
            sum(s * (1 - 2 * p) for s, p in zip(slopes, probabilities)) / NOISE - 2 * QUADRATIC_COST
        )
        move = xp.maximum(
            move + xp.clip(-gradient / xp.minimum(curvature, -1e-3), -GRID_STEP, GRID_STEP), 0
        )
    odds_factor = xp.exp(-move / NOISE)
    return move, [1 / (1 + o * odds_factor) for o in odds]


def decide_and_learn(xp, move, probabilities, latent, beliefs, draw, pool_evidence=lambda x: x):
    """Return the updated beliefs, and the outcomes that the statistics sum."""
    accepted = draw < probabilities[TRUE_CANDIDATE]
    evidence = pool_evidence(
        [xp.log(xp.maximum(xp.where(accepted, p, 1 - p), 1e-6)) for p in probabilities]
    )
    weights = [b * xp.exp(LEARNING_RATE * e) for b, e in zip(beliefs, evidence)]
    total = sum(weights)
    beliefs = [xp.maximum(w / total, 1e-30) for w in weights]
    qualified = latent + 0.5 * move >= 0
    return beliefs, [accepted, qualified, accepted & qualified, QUADRATIC_COST * move**2]


def simulate_round(xp, score, latent, group, beliefs, draw, **options):
    """Simulate one round for arrays of agents, or for the scalars of one agent."""
    return decide_and_learn(
        xp, *compute_best_response(xp, score, group, beliefs), latent, beliefs, draw, **options
    )


def sum_statistics(beliefs, outcomes, group):
    """Return `beliefs`, and the sum of each outcome and belief, overall and in group 1."""
    return beliefs, [(column.sum(), (column * group).sum()) for column in outcomes + beliefs]


def run_array_round(xp, score, latent, group, beliefs, draw, **options):
    """Simulate one round for arrays of agents, and return their beliefs and statistics."""
    return sum_statistics(
        *simulate_round(xp, score, latent, group, beliefs, draw, **options), group
    )


def generate_population(size):
    """Return the score, latent qualification and group of `size` agents."""
    rng = np.random.default_rng(0)
    group = rng.random(size, "f4") < 0.4
    score = rng.standard_normal(size, "f4") - 0.7 * group.astype("f4")
    return score, score + 0.5 * rng.standard_normal(size, "f4"), group


def create_numpy_step(size, block_size=16384):
    """Return a NumPy step function. Cache-sized blocks are much faster than whole columns."""
    score, latent, group = generate_population(size)
    beliefs, rng = np.full((4, size), 0.25, "f4"), np.random.default_rng(1)

    def step():
        for start in range(0, size, block_size):
            block = slice(start, start + block_size)
            draw = rng.random(len(score[block]), "f4")
            beliefs[:, block], _ = run_array_round(
                np, score[block], latent[block], group[block], beliefs[:, block], draw
            )

    return step


def create_cupy_step(size):
    """Return a CuPy step function that waits for the device."""
    import cupy as cp

    columns = [cp.asarray(column) for column in generate_population(size)]
    beliefs = [cp.full(size, 0.25, "f4") for _ in range(4)]

    def step():
        beliefs[:], _ = run_array_round(cp, *columns, beliefs, cp.random.random(size, "f4"))
        cp.cuda.Device().synchronize()

    return step


def compile_step(round_function, columns, size):
    """Return a step function that runs `round_function` on `columns` under `jax.jit`."""
    import jax
    import jax.numpy as jnp

    columns = [jnp.asarray(column) for column in columns]
    beliefs = [jnp.full(size, 0.25, "f4") for _ in range(4)]
    seeds = iter(range(10**9))

    @jax.jit
    def run_compiled(columns, beliefs, seed):
        return round_function(
            jnp, *columns, beliefs, jax.random.uniform(jax.random.key(seed), (size,))
        )

    def step():
        beliefs[:], _ = jax.block_until_ready(run_compiled(columns, beliefs, next(seeds)))

    return step


def create_jax_step(size):
    """Return a JAX step function."""
    return compile_step(run_array_round, generate_population(size), size)


def create_constrained_step(size, row_count=15_000, action_count=16):
    """Return a JAX step function in which each agent selects one of its row's actions.

    The probabilities are precomputed. A row's actions are contiguous, which is much faster.
    """
    score, latent, group = generate_population(row_count)
    moves = np.sort(np.random.default_rng(1).random((row_count, action_count), "f4")) / 2
    moves[:, 0] = 0
    thresholds = np.array(THRESHOLDS, "f4")[:, group.astype(int), None]
    probabilities = 1 / (1 + np.exp(np.minimum((thresholds - score[:, None] - moves) / NOISE, 60)))
    row = (np.arange(size) * row_count // size).astype("i4")

    def run_round(xp, probabilities, moves, costs, row, latent, group, beliefs, draw):
        utility = sum(b[:, None] * p[row] for b, p in zip(beliefs, probabilities)) - costs[row]
        selected = row, utility.argmax(1)
        result = decide_and_learn(
            xp, moves[selected], [p[selected] for p in probabilities], latent, beliefs, draw
        )
        return sum_statistics(*result, group)

    columns = probabilities, moves, QUADRATIC_COST * moves**2, row, latent[row], group[row]
    return compile_step(run_round, columns, size)


def create_network_step(size, degree=8):
    """Return a JAX step function in which each agent pools the evidence of `degree` others."""

    def run_round(xp, neighbours, *columns):
        def pool_evidence(evidence):
            stacked = xp.stack(evidence, 1)
            total = stacked + stacked[neighbours].sum(1)
            return list((total - total.max(1, keepdims=True)).T)

        return run_array_round(xp, *columns, pool_evidence=pool_evidence)

    neighbours = np.random.default_rng(1).integers(size, size=(size, degree), dtype="i4")
    return compile_step(run_round, (neighbours, *generate_population(size)), size)


def create_mesa_step(size):
    """Return a step function with one Python object per agent, as in Mesa's tutorials."""
    import types

    import mesa

    scalar_namespace = types.SimpleNamespace(
        exp=math.exp,
        log=math.log,
        minimum=min,
        maximum=max,
        where=lambda test, yes, no: yes if test else no,
        clip=lambda x, low, high: min(max(x, low), high),
        zeros_like=lambda _: 0.0,
    )

    class Applicant(mesa.Agent):
        def __init__(self, model, *state):
            super().__init__(model)
            self.state, self.beliefs = state, [0.25] * 4

        def step(self):
            self.beliefs, _ = simulate_round(
                scalar_namespace, *self.state, self.beliefs, self.random.random()
            )

    model = mesa.Model(rng=0)
    for state in zip(*(column.tolist() for column in generate_population(size))):
        Applicant(model, *state)
    return lambda: model.agents.do("step")


def measure_throughput(implementation, size):
    """Return the median agent-rounds per second of five steps, after one to warm up."""
    step = globals()[f"create_{implementation}_step"](size)
    step()
    times = []
    for _ in range(5):
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return size / float(np.median(times))


if __name__ == "__main__":
    agent_count = int(float(sys.argv[2])) if sys.argv[2:] else 10**6
    print(f"{measure_throughput(sys.argv[1], agent_count):.4g}")
