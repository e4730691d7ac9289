"""Starts a job's ranks: on this node, over ssh, on Slurm or with MCLI."""
