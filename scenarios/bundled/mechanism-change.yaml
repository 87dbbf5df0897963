description: >-
  In round 20 demographic parity quietly gives way to no constraint. Agents forget a little each
  round, so their beliefs can follow.
population:
  size: 20000
  gaussian:
    weights: {skill: 1.0}
    groups:
      advantaged: {mean: [0.25]}
      disadvantaged: {mean: [-0.25]}
agents:
  belief: {candidates: [none, dp], shared: true, rate: 0.002, forgetting: 0.05}
events:
  - {round: 20, mechanism: none}
