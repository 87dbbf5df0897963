description: >-
  Built to illustrate Liu et al.'s case of active harm, so it is not evidence for it. The groups are
  far apart, so parity lends to many who default, and a default lowers a score for good.
rounds: 10
regimes: [unconstrained, public, private, pfa]  # skill is a proxy here, so blinding leaves nothing
population:
  size: 20000
  gaussian:
    weights: {skill: 1.0}
    groups:
      advantaged: {share: 0.8, mean: [0.75]}
      disadvantaged: {share: 0.2, mean: [-0.75]}
decision_maker:
  false_positive_cost: 2
agents:
  outcomes: {success: 0.05, failure: -0.1}
