"""Has a model answer prompts, in training or after it."""
