"""Imported once by the process that CPU ranks are forked from, so that each starts in a fraction of a second."""

import gc
import os

os.environ["CUDA_VISIBLE_DEVICES"] = ""

import composer.algorithms  # noqa: F401
import streaming  # noqa: F401
import transformers
from composer.utils import collect_env

import tests.support.resuming  # noqa: F401

# Composer's model class imports every architecture.
list(transformers.MODEL_FOR_CAUSAL_LM_MAPPING.values())
# Composer's Trainer asks for the CPU's name, which takes a second and is then remembered.
collect_env.get_cpu_model()
# Or a collection in a rank walks over all of this, and so copies every page.
gc.freeze()
