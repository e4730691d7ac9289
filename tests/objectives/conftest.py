import pytest

from tests.support.models import CHATML, save_with_tokenizer, tiny_model, tiny_tokenizer


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    """A chat model with dropout, which the built-in objectives must turn off."""
    folder = save_with_tokenizer("llama", tmp_path_factory.mktemp("objectives") / "model", CHATML)
    tiny_model("llama", vocab_size=len(tiny_tokenizer()), attention_dropout=0.5).save_pretrained(folder)
    return folder
