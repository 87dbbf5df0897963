description: Lending on German Credit, by sex. Only the sum and the term can move.
population:
  dataset: german
decision_maker:
  use_sensitive: true  # as in the papers; most lenders may not
