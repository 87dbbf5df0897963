description: Fraud screening of payments to empty and to funded accounts. The sum can move.
population:
  dataset: paysim
decision_maker:
  use_sensitive: true  # as in the papers
