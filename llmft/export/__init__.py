"""Writes a Hugging Face folder: the source, with only what training changed."""
