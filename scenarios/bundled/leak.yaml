description: Half of the advantaged group is told the true mechanism, and nobody else is.
population:
  size: 20000
  gaussian:
    weights: {skill: 1.0}
    groups:
      advantaged: {mean: [0.25]}
      disadvantaged: {mean: [-0.25]}
agents:
  belief:
    leak: {advantaged: 0.5}
