"""A text's tokens, with their positions in it."""
