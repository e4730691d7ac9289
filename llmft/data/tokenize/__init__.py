"""Rows to samples: token ids, and which of them are trained."""
