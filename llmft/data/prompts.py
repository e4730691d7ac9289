"""What a model is given in order to answer: from a text, or cut from an example."""

from collections import defaultdict

import numpy as np
from transformers import PreTrainedTokenizerBase

from llmft.data.encode import Encoder
from llmft.data.example import IGNORED, Example
from llmft.data.kinds import Kind, source_and_target
from llmft.data.rows import PromptRow

_OPENING_OF_A_DOCUMENT = 32


def prompt_ids(tokenizer: PreTrainedTokenizerBase, kind: Kind, prompt: str, system: str = "") -> list[int]:
    """The tokens that come before the answer in training."""
    if tokenizer.chat_template:
        turns = [("system", system)] * bool(system) + [("user", prompt)]
        messages = [{"role": role, "content": content} for role, content in turns]
        text = str(tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False))
        return tokenizer.encode(text, add_special_tokens=False, verbose=False)
    if kind is Kind.SEQ2SEQ:
        return tokenizer.encode("\n\n".join(filter(None, [system, prompt])), verbose=False)
    example, _ = Encoder(tokenizer).encode(PromptRow(prompt, "A", system), defaultdict(set))
    return source_and_target(example)[0].tolist()


def prompt_and_answer(example: Example) -> tuple[list[int], list[int]]:
    """What stands before the first trained tokens, and those. Of a document, its opening and the rest."""
    prompt, labels = source_and_target(example)
    start = len(prompt) or min(_OPENING_OF_A_DOCUMENT, len(example) // 2)
    labels = labels[start - len(prompt) :]
    length = np.append(labels == IGNORED, True).argmax()
    return example.input_ids[:start].tolist(), labels[:length].tolist()
