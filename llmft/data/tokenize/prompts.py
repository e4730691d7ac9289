"""What a model is given in order to answer: from a text, or cut from an example."""

import numpy as np
from transformers import PreTrainedTokenizerBase

from llmft.batches.sample import IGNORED, TokenSequence
from llmft.config import DatasetConfig
from llmft.data.read.values import RowError
from llmft.data.shape.rows import ChatRow, PromptRow
from llmft.data.tokenize.chat.template import Template
from llmft.data.tokenize.sequences import Encoder
from llmft.kinds import Kind
from llmft.kinds.seq2seq import source_and_target

_OPENING_OF_A_DOCUMENT = 32


def prompt_ids(tokenizer: PreTrainedTokenizerBase, kind: Kind, prompt: str, system: str = "") -> list[int]:
    """The tokens that come before the answer in training."""
    if tokenizer.chat_template:
        text = Template(tokenizer).render(PromptRow(prompt, "", system).as_chat().messages[:-1], prompts=True)
        return tokenizer.encode(text, add_special_tokens=False, verbose=False)
    if kind.has_encoder:
        return tokenizer.encode("\n\n".join(filter(None, [system, prompt])), verbose=False)
    return _plain_prompt(Encoder(tokenizer, DatasetConfig()), PromptRow(prompt, "A", system))


def _plain_prompt(encoder: Encoder, row: PromptRow) -> list[int]:
    [sequence], _ = encoder.encode(row, set())
    return source_and_target(sequence)[0].tolist()


def ids_before_the_answer(encoder: Encoder, kind: Kind, row: PromptRow | ChatRow, stops: set[int]) -> list[int]:
    """The same for a row of a dataset. The tokens that could end its answer are added to `stops`."""
    if not kind.has_encoder and (isinstance(row, ChatRow) or encoder.tokenizer.chat_template):
        return encoder.chats.prompt(row if isinstance(row, ChatRow) else row.as_chat(), stops)
    if isinstance(row, ChatRow):
        raise RowError("an encoder-decoder takes no chat; use prompt.")
    stops.update({encoder.tokenizer.eos_token_id} - {None})
    if kind.has_encoder:
        return prompt_ids(encoder.tokenizer, kind, encoder.text.shortened(row.prompt, encoder.enough), row.system)
    return _plain_prompt(encoder, row)


def prompt_and_answer(example: TokenSequence) -> tuple[list[int], list[int]]:
    """What stands before the first trained tokens, and those. Of a document, its opening and the rest."""
    prompt, labels = source_and_target(example)
    start = len(prompt) or min(_OPENING_OF_A_DOCUMENT, len(example) // 2)
    labels = labels[start - len(prompt) :]
    length = np.append(labels == IGNORED, True).argmax()
    return example.input_ids[:start].tolist(), labels[:length].tolist()


def before_the_last_answer(example: TokenSequence) -> list[int]:
    """Of a document, its opening."""
    is_trained = example.labels != IGNORED
    starts = 1 + np.flatnonzero(is_trained[1:] & ~is_trained[:-1])
    return example.input_ids[: starts[-1]].tolist() if len(starts) else prompt_and_answer(example)[0]
