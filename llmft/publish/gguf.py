"""Has llama.cpp's own programs turn an exported model into a GGUF file."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from llmft.export.folder import MODEL_MARK
from llmft.export.model_files import GENERATION
from llmft.publish.modelfile import modelfile
from llmft.runtime import ConfigError, RunError, explained, listed, muted

MODELFILE = "Modelfile"
_CONVERTER, _QUANTIZER = "convert_hf_to_gguf.py", "llama-quantize"
_EDITOR = "gguf-py/gguf/scripts/gguf_new_metadata.py"
_CONVERTERS_TYPES = ("f32", "f16", "bf16", "q8_0")
_GET = {
    _CONVERTER: "run `git clone https://github.com/ggml-org/llama.cpp`, and add --llama-cpp llama.cpp",
    _QUANTIZER: "run `conda install -c conda-forge llama.cpp`, or build it in the folder of --llama-cpp",
}


class GgufWriter:
    """Making one finds the programs and checks `out`, before any work is done."""

    def __init__(self, out: Path, quantization: str | None, llama_cpp: Path | None):
        self._out, self._type = out, quantization and quantization.lower()
        self.files = {out.name: out, MODELFILE: out.with_name(MODELFILE)}
        if out.exists():
            raise ConfigError(f"--out: {out} exists and would be lost; name a new file.")
        # Several quantizations may share a folder.
        if self.files[MODELFILE].exists():
            self.files[MODELFILE] = out.with_suffix(f".{MODELFILE}")
        if self.files[MODELFILE].exists():
            raise ConfigError(f"--out: {self.files[MODELFILE]} exists and would be lost; name another file.")
        self._converter, self._quantizer = _find(_CONVERTER, llama_cpp), None
        if self._type is not None and self._type not in _CONVERTERS_TYPES:
            self._quantizer = _find(_QUANTIZER, llama_cpp)
            fix = "make it executable, or get one that is built for this machine"
            with explained(f"--quantize: cannot run {self._quantizer}", fix, OSError):
                usage = subprocess.run([self._quantizer, "--help"], capture_output=True, text=True, errors="replace")
            known = re.findall(r"(?m)^ *\d+ +or +(\w+)", usage.stdout.lower())
            if known and self._type not in known:
                raise ConfigError(f"--quantize: {_QUANTIZER} has no {quantization}; use {listed(known, limit=60)}.")

    def write(self, model: Path, trust_remote_code: bool) -> None:
        if "auto_map" in _settings(model / MODEL_MARK) and any(model.glob("*.py")) and not trust_remote_code:
            raise ConfigError(
                "the model brings its own code, which llama.cpp may run; read it, then add --trust-remote-code."
            )
        if not any(model.glob("tokenizer*.json")):
            raise ConfigError("the model has no tokenizer, which a GGUF file must hold; train with tokenizer.name set.")
        with muted("transformers"):
            tokenizer = AutoTokenizer.from_pretrained(model, trust_remote_code=trust_remote_code)
        generation = _settings(model / GENERATION) or _settings(model / MODEL_MARK)
        stops = [ids] if isinstance(ids := generation.get("eos_token_id"), int) else ids or []
        with explained(f"--out: cannot write {self._out}", "name another file", OSError):
            self._out.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self._out.parent, prefix=".llmft-") as folder:
                others = [token for token in stops if token != tokenizer.eos_token_id]
                self._convert(model, Path(folder), others).rename(self._out)
            self.files[MODELFILE].write_text(modelfile(self._out.name, tokenizer, stops, generation), encoding="utf-8")

    def _convert(self, model: Path, folder: Path, other_stops: Sequence[int]) -> Path:
        file, dtype = folder / "converted.gguf", self._type if self._type in _CONVERTERS_TYPES else "auto"
        options: list[Any] = ["--outfile", file, "--outtype", dtype, f"--model-name={self._out.stem}"]
        _run(sys.executable, self._converter, model.absolute(), *options)
        if self._quantizer is not None:
            _run(self._quantizer, file, file := folder / "quantized.gguf", self._type)
        # The converter reads the tokenizer's stop token alone. A file has room for two more, and ours come last.
        if pairs := list(zip(("eot", "eom"), reversed(other_stops), strict=False)):
            options = [word for pair in pairs for word in ("--special-token-by-id", *pair)]
            editor = self._converter.parent / _EDITOR
            _run(sys.executable, editor, file, file := folder / "stopping.gguf", "--force", *options)
        return file


def _find(program: str, llama_cpp: Path | None) -> Path:
    folders = [llama_cpp / part for part in ("", "build/bin", "bin")] if llama_cpp else []
    path = os.pathsep.join([*map(str, folders), os.environ.get("PATH", "")])
    if (found := shutil.which(program, os.R_OK, path)) is None:
        places = f"in {llama_cpp} or on PATH" if folders else "on PATH"
        raise ConfigError(f"GGUF needs llama.cpp's {program}, which is not {places}; {_GET[program]}.")
    return Path(found).resolve()


def _run(*command: Any) -> None:
    name = Path(command[command[0] == sys.executable]).name
    print(f"Running {name}", flush=True)
    result = subprocess.run(
        list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    )
    if result.returncode:
        cause = (result.stdout.strip().splitlines() or [f"status {result.returncode}"])[-1]
        fix = "install that module with pip" if "No module named" in cause else "a newer llama.cpp may know this model"
        raise RunError(f"llama.cpp's {name} has failed ({cause[:300]}); {fix}.")


def _settings(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes()) if path.exists() else {}
