description: Agents differ in cost and in how fast they learn, and follow four policies.
population:
  size: 20000
  gaussian:
    weights: {skill: 1.0}
    groups:
      advantaged: {mean: [0.25]}
      disadvantaged: {mean: [-0.25]}
agents:
  policy: {expected: 0.4, likeliest: 0.2, worst_case: 0.2, never: 0.2}
  cost:
    weight: {lognormal: [8, 0.5]}
  belief:
    rate: {uniform: [0.1, 0.9]}
