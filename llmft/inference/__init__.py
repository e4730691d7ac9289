"""Has a model answer a prompt, in training or after it."""
