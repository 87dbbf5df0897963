description: There are places for three in ten, so one agent's gain is another's rejection.
population:
  size: 20000
  gaussian:
    weights: {skill: 1.0}
    groups:
      advantaged: {mean: [0.25]}
      disadvantaged: {mean: [-0.25]}
decision_maker:
  capacity: 0.3
