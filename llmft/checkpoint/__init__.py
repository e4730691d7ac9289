"""Saves and loads the training state, on any number of ranks."""
