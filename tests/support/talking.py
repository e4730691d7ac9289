"""Jobs on text, whose models have a tokenizer and so can be asked."""

import transformers

from tests.support.jobs import job_config
from tests.support.models import CHATML, auto_class, save_with_tokenizer
from tests.support.reference import likeliest_tokens, load_plain

ROWS = [{"prompt": f"say {word}", "response": f"the {word} {word}"} for word in ["ab", "hello", "user", "please"] * 3]


def talking_config(folder, family="mistral", rows=ROWS, template=CHATML):
    model = save_with_tokenizer(family, folder / "model", template if family in ("llama", "mistral") else None)
    return job_config(folder, model, rows) | {"optimizer": {"name": "adamw", "lr": 0.01}, "max_duration": "4ba"}


def chat(prompt, system=""):
    opening = f"<|im_start|>system\n{system}<|im_end|>\n" if system else ""
    return f"{opening}<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n"


def plain_answer(folder, text, count, family="mistral", model=None):
    """To `text` as it stands. Only a chat gets no special tokens added."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = model or load_plain(folder, auto_class(family))
    is_chat = text.startswith("<|im_start|>")
    stops = tokenizer.convert_tokens_to_ids(["</s>", *["<|im_end|>"] * bool(tokenizer.chat_template)])
    return tokenizer.decode(
        likeliest_tokens(model, tokenizer.encode(text, add_special_tokens=not is_chat), count, stops)
    )
