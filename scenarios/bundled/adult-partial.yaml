description: >-
  Adult, with assumptions chosen so that pfa narrows the gap at little cost in welfare, as in the
  PFA paper's Figures 5 and 6. So it is not evidence for them.
population:
  dataset: adult
decision_maker:
  use_sensitive: true
  noise: 0.21
agents:
  cost: {weight: 0.9, by_group: {female: 0.32}}
  belief: {rate: 0.12}
