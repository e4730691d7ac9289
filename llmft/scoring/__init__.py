"""Judges a model's answers, for tasks and as rewards."""
