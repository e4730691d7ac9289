"""An exported model or adapter, loaded as plain transformers and peft would, to answer prompts."""

import json
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any

import peft
import torch
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from llmft.batches.request import Request
from llmft.config import DatasetConfig, ModelConfig
from llmft.data.read.values import RowError
from llmft.data.shape.prompts import Prompts
from llmft.data.tokenize.chat.reading_back import ReplyReader
from llmft.data.tokenize.other_kinds import MAKERS
from llmft.data.tokenize.prompts import prompt_ids
from llmft.data.tokenize.samples import SampleMaker
from llmft.data.tokenize.text.positions import TextTokenizer
from llmft.export.folder import ADAPTER_MARK, ADAPTER_WEIGHTS, MODEL_MARK, overrides_in
from llmft.inference.generator import Generator
from llmft.kinds import KINDS, Kind, usual_kind
from llmft.model.forward.fast_paths import FastPaths
from llmft.model.loading.architecture import caps_attention_scores, length_limit, overridden
from llmft.model.loading.quantized import DECODED_DTYPE, load_decoded, quantization_of, require_decodable
from llmft.objectives.language_model import OWN_CLASSES
from llmft.run.first_adapter import rows_in
from llmft.runtime import ConfigError, first_line, muted

_SCORES = "the model gives scores and writes no answers; load it with transformers' text-classification pipeline."


class ExportedModel:
    def __init__(self, folder: Path, base: str | None, trust_remote_code: bool):
        """`base` is where an adapter's base model is, if not where the adapter says."""
        is_adapter = (folder / ADAPTER_WEIGHTS).exists() or not (folder / MODEL_MARK).exists()
        if base is not None and not is_adapter:
            raise ConfigError("--base: this is a whole model and no adapter; leave the option out.")
        if not any(folder.glob("tokenizer*.json")):
            raise ConfigError("the model has no tokenizer, so it cannot read a prompt; train with tokenizer.name set.")
        self._device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
        self._options: dict[str, Any] = {"trust_remote_code": trust_remote_code}
        try:
            with muted("transformers"):
                self._tokenizer = AutoTokenizer.from_pretrained(folder, **self._options)
                self.kind, model = self._load_adapter(folder, base) if is_adapter else self._load_whole(folder)
        except (ConfigError, MemoryError):
            raise
        # The hub client, safetensors and peft share no narrower base class.
        except Exception as error:
            if "trust_remote_code" in str(error):
                raise ConfigError("the model brings its own code; read it, then add --trust-remote-code.") from None
            fix = "name the adapter's base model with --base" if is_adapter else "check its files"
            raise ConfigError(f"cannot load {folder} ({first_line(error)}); {fix}.") from None
        self._model = model.to(self._device).eval()

    def reply(
        self, prompt: str, system: str, raw: bool, max_new_tokens: int, temperature: float, seed: int
    ) -> tuple[str, bool]:
        """The answer, and whether it was cut off."""
        tokenizer = self._tokenizer
        try:
            ids = tokenizer.encode(prompt, verbose=False) if raw else prompt_ids(tokenizer, self.kind, prompt, system)
        except RowError as error:
            raise ConfigError(f"PROMPT: {str(error).partition('; ')[0]}; leave --system out, or add --raw.") from None
        if limit := self._limit(len(ids) + (not self.kind.has_encoder)):
            max_new_tokens = min(max_new_tokens, limit - (1 if self.kind.has_encoder else len(ids)))
        generator = self.generator()
        [tokens] = generator.answer([Request(tuple(ids), max_new_tokens, seed)], temperature)
        text = ReplyReader(TextTokenizer(tokenizer), generator.stop_tokens).decoded(tokens)
        return text, tokens[-1] not in generator.stop_tokens

    def generator(self, stop_tokens: Collection[int] = ()) -> Generator:
        network = OWN_CLASSES[self.kind](self._model).eval()
        # As in training: SDPA may drop a soft cap.
        attention = "eager" if caps_attention_scores(self._model.config) else None
        network.use(FastPaths(self._model.dtype, padded_attention=attention), [])
        return Generator(network, self._device, stop_tokens)

    def maker(self, dataset: DatasetConfig, key: str, keys: Prompts) -> SampleMaker:
        limit, size = length_limit(self._model.config, self.kind)[0], self._model.config.get_text_config().vocab_size
        sizes: Any = {"max_seq_len": limit or sys.maxsize, "vocab_size": size, "keys": keys}
        return MAKERS[self.kind](dataset, key, self._tokenizer, **sizes)

    def fill_masks(self, prompt: str) -> str:
        input_ids = torch.tensor([self._tokenizer.encode(prompt, verbose=False)], device=self._device)
        if not (is_mask := input_ids == self._tokenizer.mask_token_id).any():
            raise ConfigError(f"PROMPT: a masked model fills in {self._tokenizer.mask_token}; put that in the prompt.")
        self._limit(input_ids.numel())
        with torch.no_grad():
            likeliest = self._model(input_ids=input_ids).logits[..., : len(self._tokenizer)].argmax(-1)
        return str(self._tokenizer.decode(torch.where(is_mask, likeliest, input_ids)[0], skip_special_tokens=True))

    def _limit(self, needed: int) -> int | None:
        limit, _ = length_limit(self._model.config, self.kind)
        if limit is not None and needed > limit:
            raise ConfigError(f"PROMPT: it needs {needed:,} tokens, and the model takes {limit:,}; shorten it.")
        return limit

    def _load_whole(self, folder: Path) -> tuple[Kind, Any]:
        architecture = AutoConfig.from_pretrained(folder, **self._options)
        if any(name.endswith("ForSequenceClassification") for name in architecture.architectures or ()):
            raise ConfigError(_SCORES)
        kind = usual_kind(architecture)
        return kind, self._load_weights(str(folder), kind)

    def _load_adapter(self, folder: Path, base: str | None) -> tuple[Kind, Any]:
        settings = json.loads((folder / ADAPTER_MARK).read_bytes())
        kind = {kind.peft_task: kind for kind in KINDS.values()}[settings.get("task_type")]
        if kind.scores:
            raise ConfigError(_SCORES)
        revision = None if base else settings.get("revision")
        model = self._load_weights(base or settings["base_model_name_or_path"], kind, revision, overrides_in(folder))
        embedding = model.get_input_embeddings()
        # The adapter brings the rows of any new tokens.
        has_rows = settings.get("modules_to_save") or settings.get("trainable_token_indices")
        names = [name for name, layer in model.named_modules() if layer is embedding]
        if len(self._tokenizer) > len(embedding.weight) and (
            has_rows or rows_in(folder, names) > len(embedding.weight)
        ):
            model.resize_token_embeddings(len(self._tokenizer), mean_resizing=False)
        if (folder / "generation_config.json").exists():
            model.generation_config = GenerationConfig.from_pretrained(folder)
        return kind, peft.PeftModel.from_pretrained(model, folder).get_base_model()

    def _load_weights(self, source: str, kind: Kind, revision: str | None = None, overrides: Any = None) -> Any:
        architecture = AutoConfig.from_pretrained(source, revision=revision, **self._options)
        if overrides:
            named = {"pretrained_model_name_or_path": source, "revision": revision, "config_overrides": overrides}
            architecture = overridden(architecture, ModelConfig(**named))
        require_decodable(architecture, source)
        stored = DECODED_DTYPE if quantization_of(architecture) else "auto"
        dtype = torch.float32 if self._device.type == "cpu" else stored
        options = self._options | {"revision": revision, "dtype": dtype, "output_loading_info": True}
        return load_decoded(kind.auto_class(architecture), source, architecture, **options)[0]
