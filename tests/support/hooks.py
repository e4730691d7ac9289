"""A callback for configs to name, with any arguments."""

import composer


class Hook(composer.Callback):
    def __init__(self, **arguments):
        self.arguments = arguments
