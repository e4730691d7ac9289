"""Starts `llmft train` on several nodes: over ssh, through Slurm, or from an MCLI run file. Imports no torch."""
