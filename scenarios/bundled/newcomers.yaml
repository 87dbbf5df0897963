description: >-
  The accepted leave, and so do a fifth of the rejected. Those who replace them know nothing yet.
population:
  size: 20000
  gaussian:
    weights: {skill: 1.0}
    groups:
      advantaged: {mean: [0.25]}
      disadvantaged: {mean: [-0.25]}
agents:
  turnover: {accepted: 1, rejected: 0.2}
