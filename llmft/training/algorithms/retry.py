"""How an algorithm asks for a step again."""


class Retry(Exception):
    """Raised on every rank before the update. llmft's Trainer then starts the step, or the evaluation, anew."""
