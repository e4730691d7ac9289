"""Fine-tune any Hugging Face language model from one YAML, on MosaicML Composer."""

import lazy_loader

__version__ = "0.1.0"
# The public names stand in __init__.pyi. Most import torch, which takes seconds that `llmft --help` should not spend.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
