"""Which samples each step has, and which rank gets them."""
