"""The public array functions and scikit-learn estimators."""
