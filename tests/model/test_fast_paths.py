"""The start-up checks keep what is right for a model, and catch what is not, even below bf16's rounding."""

import functools
import time
import types

import pytest
import torch
import transformers

from llmft import CausalLM, ConfigError
from llmft.batches.microbatch import Layout
from llmft.kernels.cross_entropy import LogitTransform
from llmft.model.checks import blocks as blocks_module
from llmft.model.checks import choose as choose_module
from llmft.model.checks.choose import choose_fast_paths
from llmft.model.checks.probe import Probe
from llmft.model.experts.layers import use_grouped_products
from llmft.model.forward.fast_paths import FastPaths
from llmft.model.forward.predictions import Predictions
from llmft.runtime import compat
from llmft.sharding.blocks import find_blocks
from tests.support.jobs import RecordingRecipe, assert_equals_plain_loop, job_config, train
from tests.support.models import needs_current, tiny_config, tiny_model
from tests.support.ranks import run_ranks

BOTH_PRECISIONS = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])


def choose(hf_model, dtype=torch.float32, longest=100, model_class=CausalLM, **switches):
    model, blocks = model_class(hf_model), list(find_blocks(hf_model).values())
    probe = Probe(model, torch.device("cpu"), FastPaths(dtype))
    with compat.compiler_settings(64):
        paths = choose_fast_paths(probe, blocks, longest=longest, usual_lengths=[9, 20], max_tokens=64, **switches)
    model.use(paths, blocks)
    return model, paths


def freshly_initialised(family, **overrides):
    """Its small weights make every fault faint."""
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(tiny_config(family, **overrides))


@pytest.mark.sweep(quick="mistral", ci="bloom")
@BOTH_PRECISIONS
@pytest.mark.parametrize(
    ("family", "layout", "reason"),
    [
        ("opt", Layout.PACKED, "packed"),
        ("mistral", Layout.PACKED, "packed"),
        ("bloom", Layout.PADDED, "does not use transformers' attention interface"),
        ("mamba", Layout.PADDED, "does not use transformers' attention interface"),
        ("gpt_oss", Layout.PACKED, "packed"),
        ("llama4_text", Layout.PACKED, "packed"),
    ],
)
def test_the_layout_is_the_fastest_that_is_right(family, layout, reason, dtype):
    _, paths = choose(freshly_initialised(family), dtype)

    assert paths.layout is layout
    assert reason in paths.description


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda options: options | {"novelty": 1}, "its attention needs novelty"),
        (
            lambda options: options | {"attention_mask": options["attention_mask"] * 0},
            "its attention mask is not causal",
        ),
    ],
)
def test_attention_of_an_unknown_kind_is_not_packed(change, reason):
    model = freshly_initialised("llama")
    model.model.layers[0].self_attn.register_forward_pre_hook(
        lambda layer, arguments, options: (arguments, change(options) if "example_lengths" in options else options),
        with_kwargs=True,
    )

    assert choose(model)[1].description.startswith(f"padded (no packing: {reason}")


@BOTH_PRECISIONS
def test_a_faint_leak_outside_attention_is_caught(dtype):
    model = tiny_model("llama")
    model.model.layers[0].mlp.register_forward_hook(lambda module, inputs, output: output + 0.01 * _one_later(output))

    _, paths = choose(model, dtype)

    assert paths.description.startswith("padded (no packing: packed examples leak into each other)")


@needs_current
def test_experts_that_rounding_picks_otherwise_do_not_count_against_packing():
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 16, "initializer_range": 0.125}
    model = freshly_initialised("gpt_oss", num_local_experts=32, num_experts_per_tok=4, **sizes).bfloat16()
    use_grouped_products(model)
    paths = choose(model, torch.bfloat16, share_prefix="auto")[1]

    assert (paths.layout, paths.shares_prefixes) == (Layout.PACKED, True), paths.description


def _verdict_on_a_compiler_that_never_ends():
    choose_module._SECONDS_TO_COMPILE = 0.2
    blocks_module.compiled = lambda forward: lambda *arguments, **options: time.sleep(500)
    model = CausalLM(tiny_model("llama"))
    probe, blocks = Probe(model, torch.device("cpu"), FastPaths()), list(find_blocks(model.model).values())
    probe, words = choose_module._choose_compile(probe, "auto", blocks, choose_module._usual(probe, [9], 64))
    return probe.paths.compiled, words


def test_compiling_that_takes_too_long_is_given_up():
    [verdict] = run_ranks(1, _verdict_on_a_compiler_that_never_ends)

    assert verdict == (False, "not compiled (compiling a block took over 0.2 s; set compile=true to wait for it)")


def _one_later(states):
    return torch.nn.functional.pad(states[:, :-1], (0, 0, 1, 0))


def renumbered(model, renumber):
    def when_given(module, args, kwargs):
        given = kwargs.get("position_ids")
        return args, kwargs | {"position_ids": None if given is None else renumber(given)}

    model.register_forward_pre_hook(when_given, with_kwargs=True)
    return model


@BOTH_PRECISIONS
def test_positions_that_do_not_restart_are_caught(dtype):
    model = renumbered(tiny_model("opt"), lambda positions: torch.arange(positions.shape[1])[None])

    assert "a packed example's logits differ from its own" in choose(model, dtype)[1].description


@pytest.mark.parametrize(
    ("renumber", "reason"),
    [
        (lambda positions: torch.arange(positions.shape[1])[None], "do not restart"),
        (lambda positions: positions + 2, "numbers positions in a way of its own"),
    ],
)
def test_wrong_positions_are_caught_where_they_move_the_logits_less_than_bf16_may(renumber, reason):
    model = renumbered(tiny_model("opt"), renumber)
    model.model.decoder.embed_positions.weight.data *= 0.01

    assert reason in choose(model, torch.bfloat16)[1].description


def test_a_model_that_mixes_a_batchs_rows_gets_one_example_at_a_time():
    model = tiny_model("bloom")
    model.transformer.ln_f.register_forward_hook(lambda module, inputs, output: output + 0.01 * output.mean(0))

    assert choose(model)[1].layout is Layout.SINGLE


def test_rotary_scales_that_follow_the_longest_neighbour_get_one_example_at_a_time():
    rope = {"type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    model = tiny_model("phi3", rope_scaling=rope, original_max_position_embeddings=64)

    assert choose(model, longest=64)[1].layout is Layout.PACKED
    model.set_attn_implementation("sdpa")
    assert choose(model, longest=100)[1].layout is Layout.SINGLE


def test_a_model_that_sees_later_tokens_is_refused():
    with pytest.raises(ConfigError, match="a token sees the ones after it"):
        choose(tiny_model("bert", is_decoder=False))


def failing_with(hook):
    model = tiny_model("llama")
    model.model.layers[0].mlp.register_forward_hook(hook)
    return model


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "hook",
    [
        # As DeBERTa's attention does.
        lambda module, inputs, output: output.masked_fill(output > 1e4, torch.finfo(torch.float32).min),
        lambda module, inputs, output: output.index_add(0, torch.tensor([0]), torch.zeros(output[:1].shape)),
    ],
)
def test_a_model_that_fails_under_autocast_is_told_to_use_fp32(hook, dtype):
    with pytest.raises(ConfigError, match=rf"precision: LlamaForCausalLM fails in {dtype} \(.+\); use precision=fp32"):
        choose(failing_with(hook), dtype)
    assert choose(failing_with(hook))[1].fused_loss


def test_an_error_that_precision_does_not_explain_keeps_its_traceback():
    with pytest.raises(RuntimeError, match="is invalid for input of size"):
        choose(failing_with(lambda module, inputs, output: output.view(7, 7, 7)), torch.bfloat16)


@BOTH_PRECISIONS
@pytest.mark.parametrize(
    ("family", "overrides", "scale", "cap"),
    [
        ("codegen", {}, 1, None),
        ("gemma2", {"final_logit_softcapping": 30.0}, 1, 30),
        ("cohere", {}, 0.3, None),
        ("granite", {}, 1 / 8, None),
    ],
)
def test_scales_and_soft_caps_after_the_head_are_measured(family, overrides, scale, cap, dtype):
    model, _ = choose(freshly_initialised(family, **overrides), dtype)

    assert model.paths.logit_transform.scale == pytest.approx(scale, rel=1e-6)
    assert model.paths.logit_transform.cap == cap


@BOTH_PRECISIONS
@pytest.mark.parametrize(
    "change", [lambda logits: logits.clamp(max=50), lambda logits: logits + torch.arange(131) / 100]
)
def test_any_other_change_after_the_head_keeps_the_plain_loss(change, dtype):
    model = freshly_initialised("llama")
    model.register_forward_hook(lambda module, inputs, output: type(output)(logits=change(output.logits)))

    lm, paths = choose(model, dtype)

    assert (paths.fused_loss, lm.paths.logit_transform, paths.layout) == (False, None, Layout.PACKED)


def test_a_path_that_is_required_but_wrong_is_an_error():
    with pytest.raises(ConfigError, match=r"packing: true cannot be used .* attention interface; set it to auto"):
        choose(tiny_model("bloom"), packing=True)


def _broken(function, **options):
    raise RuntimeError("no compiler")


@pytest.mark.parametrize(
    ("compiler", "message"),
    [
        (_broken, "no compiler"),
        (lambda function, **options: lambda *a, **k: 1.01 * function(*a, **k), "gives other results"),
    ],
)
def test_a_compiler_that_fails_or_is_wrong_is_caught(compiler, message, monkeypatch):
    monkeypatch.setattr(torch, "compile", compiler)

    with pytest.raises(ConfigError, match=f"compile: true cannot be used .*{message}"):
        choose(tiny_model("llama"), compile=True)


@pytest.mark.parametrize(
    ("family", "norm"),
    [("llama", "model.norm"), ("opt", "model.decoder.final_layer_norm"), ("gpt2", "transformer.ln_f")],
)
def test_the_final_norm_is_compiled_and_checked_like_a_block(family, norm, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **options: functools.partial(function))
    model, _ = choose(tiny_model(family), compile=True)

    compiled = {name for name, part in model.model.named_modules() if isinstance(part.forward, functools.partial)}
    assert compiled == {*find_blocks(model.model), norm}

    def wrong_for_norms(function, **options):
        return (lambda states: 1.01 * function(states)) if "Norm" in function.__qualname__ else function

    monkeypatch.setattr(torch, "compile", wrong_for_norms)
    with pytest.raises(ConfigError, match="Norm gives other results"):
        choose(tiny_model(family), compile=True)


@pytest.mark.parametrize("transform", [LogitTransform(), LogitTransform(0.5, 2.0)])
@pytest.mark.parametrize("rows_per_chunk", [4, 100])
def test_all_chunked_losses_equal_plain_cross_entropy(transform, rows_per_chunk, monkeypatch):
    torch.manual_seed(0)
    inputs = hidden, weight, bias = [torch.randn(*shape, requires_grad=True) for shape in ((11, 8), (20, 8), (20,))]
    labels = torch.randint(20, (11,))
    logits = (hidden @ weight.T + bias) * transform.scale
    losses = torch.nn.functional.cross_entropy(
        logits if transform.cap is None else 2 * torch.tanh(logits / 2), labels, reduction="none"
    )
    monkeypatch.setattr(Predictions, "_rows_per_chunk", lambda self: rows_per_chunk)
    head, factors = types.SimpleNamespace(weight=weight, bias=bias), torch.randn(11)
    ours = Predictions(labels, None, hidden, head, FastPaths(logit_transform=transform), {})
    plain = functools.partial(torch.nn.functional.cross_entropy, reduction="none")

    for total, expected in [
        (0.3 * ours.cross_entropy(), 0.3 * losses.sum()),
        (0.3 * ours.summed(plain), 0.3 * losses.sum()),
        (-ours.token_logprobs() @ factors, losses @ factors),
        (ours.per_token(plain) @ factors, losses @ factors),
    ]:
        torch.testing.assert_close(total, expected)
        gradients = (torch.autograd.grad(each, inputs, retain_graph=True) for each in (total, expected))
        torch.testing.assert_close(*gradients)


def _stream_dtypes(lm):
    seen = set()
    for block in find_blocks(lm.model).values():
        block.register_forward_pre_hook(lambda module, inputs: seen.add(inputs[0].dtype))
    lm({"input_ids": torch.arange(5)[None]})
    return seen


@pytest.mark.parametrize("family", ["llama", "opt", "gpt2"])
def test_bf16_keeps_the_states_between_blocks_in_bf16_as_sharding_does(family):
    lm, _ = choose(tiny_model(family), torch.bfloat16)

    assert (_stream_dtypes(lm), lm.paths.narrows_stream) == ({torch.bfloat16}, True)
    lm.model.set_attn_implementation("sdpa")
    assert lm.model(torch.arange(5)[None]).logits.dtype == torch.float32


def _refuse_bf16(module, inputs, output):
    assert output.dtype == torch.float32


@pytest.mark.parametrize("hook", [lambda module, inputs, output: output.float(), _refuse_bf16])
def test_a_model_that_returns_to_fp32_or_needs_it_keeps_fp32_throughout(hook):
    model = tiny_model("llama")
    model.model.layers[0].register_forward_hook(hook)

    lm, _ = choose(model, torch.bfloat16)

    assert (_stream_dtypes(lm), lm.paths.narrows_stream) == ({torch.float32}, False)


class WithAPartOfTwoResults(RecordingRecipe):
    """In tiles the second is gone, so that check raises in the middle of a pass, and no later check runs one."""

    def build_model(self):
        model = super().build_model()
        block = model.model.model.layers[1]
        own = type(block.input_layernorm)
        block.input_layernorm.__class__ = type("Twice", (own,), {"forward": lambda *args: 2 * [own.forward(*args)]})
        block.self_attn.register_forward_pre_hook(
            lambda _, args, given: (args, given | {"hidden_states": sum(given["hidden_states"]) / 2}), with_kwargs=True
        )
        return model


def test_a_check_that_raises_within_a_pass_leaves_all_weights_training(saved_model, tmp_path):
    job = train(job_config(tmp_path, saved_model("llama")), ranks=2, recipe=WithAPartOfTwoResults)

    assert_equals_plain_loop(job, saved_model("llama"))
