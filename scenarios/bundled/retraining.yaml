description: >-
  The decision-maker refits every 5 rounds on what applicants submitted. The test can be gamed, and
  only skill can really improve.
population:
  size: 20000
  gaussian:
    weights: {skill: 1.0, test: 1.0}
    groups:
      advantaged: {mean: [0.25, 0.25]}
      disadvantaged: {mean: [-0.25, -0.25]}
  gameable: [test]
decision_maker:
  training: retrain
  retrain_every: 5
