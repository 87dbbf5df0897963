description: Two synthetic groups. Skill counts most, tests can be gamed, and a network is inherited.
population:
  size: 20000
  gaussian:
    weights: {skill: 1.0, test: 0.5, network: 0.25}
    noise: 0.5
    groups:
      advantaged: {share: 0.6, mean: [0.25, 0.25, 0.5]}
      disadvantaged: {share: 0.4, mean: [-0.25, -0.25, -0.5]}
  mutable: [skill, test]
  gameable: [test]
decision_maker:
  use_sensitive: true
