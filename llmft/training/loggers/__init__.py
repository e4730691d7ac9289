"""Sends a run's records to other tools, through Composer's loggers."""
