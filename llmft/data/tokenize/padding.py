"""A pad token for a causal model that scores. transformers reads its score at the last token that is not one."""

import contextlib
from typing import Any

from transformers import AddedToken

from llmft.data.read.values import RowError
from llmft.data.tokenize.chat.template import QUESTION, REPLY, Template

NEW_PAD = AddedToken("<|padding|>", special=True, normalized=False)


def token_that_ends_nothing(tokenizer: Any) -> str | None:
    """The tokenizer's pad token, or another special one, if no text ends with it."""
    endings = {tokenizer.eos_token_id, *tokenizer.encode("a")[-1:]}
    with contextlib.suppress(RowError):
        for chat in ([QUESTION], [QUESTION, REPLY]) if tokenizer.chat_template else ():
            endings.update(tokenizer.encode(Template(tokenizer).render(chat), add_special_tokens=False)[-1:])
    known = [(getattr(tokenizer, f"{name}_token"), getattr(tokenizer, f"{name}_token_id")) for name in ("pad", "bos")]
    return next((str(token) for token, id_ in known if token is not None and id_ not in endings), None)
