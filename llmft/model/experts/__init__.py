"""A mixture's experts, where transformers stacks their weights in one tensor."""
