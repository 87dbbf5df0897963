description: >-
  Refits for equal opportunity see the labels of the accepted only. One in twenty of the others is
  accepted anyway, to learn from.
population:
  size: 20000
  gaussian:
    weights: {skill: 1.0}
    groups:
      advantaged: {mean: [0.25]}
      disadvantaged: {mean: [-0.25]}
decision_maker:
  mechanism: eop
  training: retrain
  observes: accepted
  random_acceptance: 0.05
