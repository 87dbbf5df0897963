description: Card default, by sex. The latest bill and payment can move.
population:
  dataset: credit
decision_maker:
  use_sensitive: true  # as in the papers
