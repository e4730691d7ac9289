"""Imported once by the process that ranks are forked from, so that each starts in a fraction of a second."""

import torch.distributed.checkpoint  # noqa: F401
import transformers

import llmft.recipe  # noqa: F401

# Composer's model class imports every architecture.
list(transformers.MODEL_FOR_CAUSAL_LM_MAPPING.values())
