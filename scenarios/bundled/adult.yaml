description: Screening for high income on Adult, by sex. Hours and capital gains and losses can move.
population:
  dataset: adult
decision_maker:
  use_sensitive: true  # as in the papers; most employers may not
