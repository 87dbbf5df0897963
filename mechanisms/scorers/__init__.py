"""Scorers, which map an applicant's features to one number where higher is better."""
