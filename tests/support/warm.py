"""Imported once by the process that CPU ranks are forked from, so that each starts in a fraction of a second."""

import contextlib
import functools
import gc
import os

os.environ["CUDA_VISIBLE_DEVICES"] = ""

import composer.algorithms  # noqa: F401
import streaming  # noqa: F401
import transformers
from composer.utils import collect_env

import tests.support.resuming  # noqa: F401

for family in ("bert", "bloom", "gemma2", "gpt2", "llama", "mixtral", "opt", "roberta", "t5"):
    transformers.MODEL_MAPPING[transformers.CONFIG_MAPPING[family]]
# transformers 5 compiles hundreds of patterns when it first loads any model.
with contextlib.suppress(ImportError):
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping

    get_checkpoint_conversion_mapping("llama")
# Composer's Trainer asks for the CPU's name, which takes a second and is then remembered.
collect_env.get_cpu_model()
# And for its own commit, for which it lists its files every time.
collect_env.get_composer_commit_hash = functools.cache(collect_env.get_composer_commit_hash)
collect_env.get_composer_commit_hash()
# Or a collection in a rank walks over all of this, and so copies every page.
gc.freeze()
