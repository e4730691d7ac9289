"""GGUF files, in the real llama.cpp: `LLAMA_CPP` is the folder of its source, and its programs are on PATH."""

import contextlib
import json
import os
import shutil
import subprocess
import time

import pytest
import requests
import transformers

import llmft
from llmft.publish.gguf import GgufWriter
from tests.support import ROOT
from tests.support.jobs import command, train
from tests.support.models import CHATML, save_with_tokenizer, tiny_tokenizer
from tests.support.ports import reserved_port
from tests.support.reference import likeliest_tokens, load_plain

LLAMA_CPP = os.environ.get("LLAMA_CPP")
needs_llama_cpp = pytest.mark.skipif(not LLAMA_CPP or not shutil.which("llama-server"), reason="needs llama.cpp")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--out m.gguf", "GGUF needs llama.cpp's convert_hf_to_gguf.py, which is not on PATH; run `git clone"),
        ("--out m.gguf --llama-cpp . --quantize q4_k_m", "GGUF needs llama.cpp's llama-quantize, which is not in ."),
        ("--out folder --quantize q4_k_m", "--quantize: it is for GGUF"),
        ("--out m.gguf --no-merge-adapter", "holds a whole model"),
        ("--out earlier.gguf", "earlier.gguf exists and would be lost"),
    ],
)
def test_what_cannot_work_is_refused_before_any_work(options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    present = {tmp_path / "convert_hf_to_gguf.py", tmp_path / "earlier.gguf"}
    for path in present:
        path.touch()
    result = command("export", "run", *options.split(), variables={"PATH": str(tmp_path / "nothing")})

    assert (result.returncode, message in result.stderr) == (2, True), result.stderr
    assert set(tmp_path.iterdir()) == present


@pytest.mark.parametrize(("mode", "cause"), [(0o644, "Permission denied"), (0o755, "Exec format error")])
def test_a_quantizer_that_cannot_run_gets_one_message(mode, cause, tmp_path):
    for name in ("convert_hf_to_gguf.py", "llama-quantize"):
        (tmp_path / name).touch(mode)
    result = command("export", "run", "--out", tmp_path / "m.gguf", "--llama-cpp", tmp_path, "--quantize", "q4_k_m")

    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert f"llama-quantize ({cause})" in result.stderr


def modelfile_of(folder, template, stop):
    """With a converter that writes an empty file, and an editor that copies it."""
    editor = folder / "gguf-py/gguf/scripts/gguf_new_metadata.py"
    editor.parent.mkdir(parents=True)
    editor.write_text("import shutil, sys; shutil.copy(*sys.argv[1:3])")
    (folder / "convert_hf_to_gguf.py").write_text("import sys; open(sys.argv[3], 'w')")
    model = save_with_tokenizer("llama", folder / "model", template)
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": stop}))
    GgufWriter(folder / "m.gguf", None, folder).write(model, trust_remote_code=False)
    return (folder / "Modelfile").read_text()


def test_token_zero_can_be_the_stop_token(tmp_path):
    assert f'PARAMETER stop "{tiny_tokenizer().decode([0])}"' in modelfile_of(tmp_path, CHATML, 0)


@pytest.mark.parametrize(
    "template",
    [
        "{% if messages[2] %}{{ raise_exception('one turn only') }}{% endif %}" + CHATML,
        "Q: {{ messages[0].content }} A:",
    ],
    ids=["refuses", "drops"],
)
def test_a_template_of_one_turn_is_left_out_of_the_modelfile_with_a_warning(template, tmp_path):
    with pytest.warns(UserWarning, match="Modelfile: it has no TEMPLATE"):
        lines = modelfile_of(tmp_path, template, 2).splitlines()

    assert lines[:2] == ['FROM "./m.gguf"', 'PARAMETER stop "</s>"']


@contextlib.contextmanager
def serving(*program, port, **variables):
    url = f"http://127.0.0.1:{port}"
    with subprocess.Popen(program, env=os.environ | variables) as server:
        try:
            while server.poll() is None:
                with contextlib.suppress(requests.ConnectionError):
                    if requests.get(f"{url}/health").status_code != 503:
                        break
                time.sleep(0.2)
            yield lambda path, **request: requests.post(f"{url}/{path}", json=request).json()
        finally:
            server.terminate()


def llama_server(file):
    return serving("llama-server", "--model", file, "--jinja", "--port", str(port := reserved_port()), port=port)


@pytest.fixture(scope="module")
def quickstart(tmp_path_factory):
    """Its run, and each sample's chat with the export's answer in plain transformers."""
    with contextlib.chdir(ROOT):
        job = train("yamls/quickstart.yaml", f"save_folder={tmp_path_factory.mktemp('run')}", recipe=llmft.Recipe)
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(job.folder / "hf"), load_plain(job.folder / "hf")
    rows, answers = job.lines(ROOT / "llmft/starter/data/eval.jsonl")[:2], []
    for chat in ([{"role": "user", "content": row["prompt"]}] for row in rows):
        prompt = tokenizer.encode(tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True))
        tokens = likeliest_tokens(model, prompt, 200, [tokenizer.eos_token_id])
        answers.append((chat, len(prompt), tokenizer.decode(tokens)))
    return job.folder, answers


@pytest.mark.slow
@needs_llama_cpp
@pytest.mark.parametrize("options", [[], ["--quantize", "Q6_K"]])
def test_the_quickstarts_file_answers_as_its_export_does_and_stops(options, quickstart, tmp_path):
    run, answers = quickstart
    result = command("export", run, "--out", tmp_path / "cafe.gguf", "--llama-cpp", LLAMA_CPP, *options)

    assert result.returncode == 0, result.stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["Modelfile", "cafe.gguf"]
    with llama_server(tmp_path / "cafe.gguf") as ask:
        for chat, prompt_tokens, expected in answers:
            reply = ask("v1/chat/completions", messages=chat, temperature=0, max_tokens=200)
            assert reply["usage"]["prompt_tokens"] == prompt_tokens
            assert [(one["message"]["content"], one["finish_reason"]) for one in reply["choices"]] == [
                (expected, "stop")
            ]


@pytest.mark.slow
@needs_llama_cpp
@pytest.mark.skipif(not shutil.which("ollama"), reason="needs Ollama")
def test_ollama_answers_the_same_with_the_modelfile(quickstart, tmp_path):
    run, answers = quickstart
    assert command("export", run, "--out", tmp_path / "cafe.gguf", "--llama-cpp", LLAMA_CPP).returncode == 0
    port = reserved_port()
    variables = {"OLLAMA_HOST": f"127.0.0.1:{port}", "HOME": str(tmp_path), "OLLAMA_NO_CLOUD": "1"}

    with serving("ollama", "serve", port=port, **variables) as ask:
        subprocess.run(["ollama", "create", "cafe"], cwd=tmp_path, env=os.environ | variables, check=True)
        for chat, prompt_tokens, expected in answers:
            reply = ask("api/chat", model="cafe", messages=chat, stream=False, options={"num_predict": 200})
            assert (reply["message"]["content"], reply["done_reason"]) == (expected, "stop")
            assert reply["prompt_eval_count"] == prompt_tokens


@pytest.mark.slow
@needs_llama_cpp
def test_a_stop_token_that_only_the_generation_config_has_stops_llama_cpp(quickstart, tmp_path):
    run, [(chat, _, answer), _] = quickstart
    model = shutil.copytree(run / "hf", tmp_path / "model")
    tokenizer, settings = (
        each.from_pretrained(model) for each in (transformers.AutoTokenizer, transformers.GenerationConfig)
    )
    tokens = tokenizer.encode(answer)
    settings.eos_token_id = [tokenizer.eos_token_id, tokens[3]]
    settings.save_pretrained(model)
    assert command("export", model, "--out", tmp_path / "m.gguf", "--llama-cpp", LLAMA_CPP).returncode == 0

    with llama_server(tmp_path / "m.gguf") as ask:
        reply = ask("v1/chat/completions", messages=chat, temperature=0, max_tokens=200)
    assert reply["usage"]["completion_tokens"] == tokens.index(tokens[3]) + 1
