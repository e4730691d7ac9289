"""Samples in flat arrays, in memory or in the token cache."""
