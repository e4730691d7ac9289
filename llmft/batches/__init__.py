"""Samples, and how they become a microbatch's tensors."""
