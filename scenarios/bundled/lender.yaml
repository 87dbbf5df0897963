description: A mortgage lender's model, cut-off, decline rules and economics, on generated applications.
population:
  dataset: generated-mortgages
  classes: {race: White, sex: Male, age >= 62: "false"}
  derived:
    ltv: loan_amount / property_value
    dti: 12 * monthly_debt / income
  mutable:
    loan_amount: {direction: down, most: 30000}
    monthly_debt: {direction: down, most: 400}
    income: {direction: up, most: 5000}
  score_kind: probability
decision_maker:
  scorer: lender-model.txt
  thresholds: {none: 0.85}
  mechanism: none
  decline_if: [dti > 0.5, ltv > 0.97]
  economics: {exposure: loan_amount, gain: 0.06, loss: 0.35}
regimes: [unconstrained]
rounds: 1
