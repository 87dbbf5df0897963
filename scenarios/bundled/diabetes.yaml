description: Screening for diabetes risk, by sex. BMI can move, and self-reports can be gamed.
population:
  dataset: diabetes
decision_maker:
  use_sensitive: true  # as in the papers
