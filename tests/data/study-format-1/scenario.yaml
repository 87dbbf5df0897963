description: Built to illustrate Lemma 1 (fairness reversal), so it is not evidence
  for it. The group that parity gives the lower threshold also moves four times more
  cheaply.
rounds: 3
regimes: [public]
population:
  gaussian:
    weights: {skill: 1.0}
    noise: 0.5
    groups:
      advantaged:
        mean: [0.25]
      disadvantaged:
        mean: [-0.25]
  size: 500
agents:
  cost:
    by_group: {disadvantaged: 0.25}
