"""Builds Composer's Trainer from a config, and runs it."""
