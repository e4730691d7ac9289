"""Estimates memory, picks the microbatch size, and recovers when it runs out."""
