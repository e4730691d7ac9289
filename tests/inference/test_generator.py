"""The generator's answers are plain `generate`'s, at any batch size and on any ranks."""

import copy
import math
import random

import pytest
import torch

import llmft
from llmft.batches.request import Request, seed_of
from llmft.inference.generator import Generator
from llmft.inference.norms import find_norms, fused
from llmft.inference.sampling import draw
from llmft.model.forward.fast_paths import FastPaths
from llmft.parallel import ranks as parallel
from tests.support.models import HYBRID_FAMILIES, VOCAB_SIZE, needs_current, tiny_model
from tests.support.ranks import run_ranks

# So many that answers end at many lengths.
STOPS = [2, *range(20, 30)]
CPU = torch.device("cpu")


class AlwaysStatic(Generator):
    def _may_be_static(self):
        return True


def requests_for(count=13, samples=1):
    rng = random.Random(0)
    prompts = [tuple(rng.randrange(3, VOCAB_SIZE) for _ in range(rng.randint(1, 20))) for _ in range(count)]
    return [Request(own, 9 + row % 7, seed_of(row, at)) for row, own in enumerate(prompts) for at in range(samples)]


def model_of(family, **settings):
    model = tiny_model(family, **settings.pop("sizes", {})).eval()
    if family == "gemma2":
        model.set_attn_implementation("eager")
    # Or a model with tied weights would say one token for ever.
    for weight in model.parameters():
        weight.data *= 3 if weight.ndim > 1 and weight is not model.get_input_embeddings().weight else 1
    for name, value in settings.items():
        setattr(model.generation_config, name, value)
    return model


def plain_answers(model, requests):
    def answer(request):
        ids, settings = torch.tensor([request.prompt], device=model.device), {"eos_token_id": STOPS, "do_sample": False}
        output = model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=request.max_new_tokens, **settings
        )
        return output[0, 1 if model.config.is_encoder_decoder else ids.shape[1] :].tolist()

    return list(map(answer, requests))


def network_of(model):
    return (llmft.Seq2SeqLM if model.config.is_encoder_decoder else llmft.CausalLM)(model)


def families(*names):
    return [pytest.param(name, marks=[needs_current] * (name in HYBRID_FAMILIES)) for name in names]


@pytest.mark.parametrize("family", families("llama", "mistral", "qwen3_5_text", "t5", "gpt2", "bloom", "bart"))
def test_the_likeliest_answers_are_those_of_plain_generate_at_any_batch_size(family):
    model, requests = model_of(family), requests_for()
    expected, generator = plain_answers(model, requests), Generator(network_of(model), CPU, STOPS)

    assert generator.description == "in batches"
    assert len({*map(len, expected)}) > 2
    for generator.most_rows in (128, 5, 1):
        assert generator.answer(requests) == expected


@pytest.mark.sweep
@pytest.mark.parametrize("family", families("rwkv", "mamba", "gpt_oss", "llama4_text", "m2m_100", *HYBRID_FAMILIES))
def test_any_other_model_gets_a_way_that_is_right(family):
    model, requests = model_of(family), requests_for(5)

    assert Generator(network_of(model), CPU, STOPS).answer(requests) == plain_answers(model, requests)


@needs_current
@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss", "gemma4_text", "qwen3_5_text", "granitemoehybrid"])
def test_decoding_in_place_gives_the_same_answers_as_rows_leave(family):
    model, requests = model_of(family), requests_for(20, samples=8)
    static, plain = (kind(network_of(model), CPU, STOPS) for kind in (AlwaysStatic, Generator))
    static.most_rows = 160

    assert static.description == "in batches, from CUDA graphs"
    assert static.answer(requests, 1.0) == plain.answer(requests, 1.0)


@needs_current
@pytest.mark.parametrize(("family", "count"), [("llama", 5), ("gemma2", 9), ("gpt2", 0), ("cohere", 0)])
def test_only_rms_norms_are_fused_and_they_give_their_own_results(family, count):
    model, ids = model_of(family), torch.arange(3, 20)[None]
    for weight in model.parameters():
        weight.data += torch.randn_like(weight) / 4 * (weight.ndim == 1)
    norms, expected = find_norms(model), model(ids).logits
    with fused(norms, torch.float32):
        actual = model(ids).logits

    assert len(norms) == count
    assert not any("forward" in vars(layer) for layer in norms)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@needs_current
def test_matrices_are_cast_once_and_the_weights_that_train_stay_as_they_are():
    model, dtypes = model_of("llama"), set()
    (network := network_of(model)).use(FastPaths(torch.bfloat16), [])
    before, generator = copy.deepcopy(model.state_dict()), AlwaysStatic(network, CPU, STOPS)
    model.lm_head.register_forward_pre_hook(lambda head, _: dtypes.add(head.weight.dtype))
    generator.answer(requests_for())

    assert dtypes == {torch.bfloat16}
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("settings", [{"repetition_penalty": 1.7}, {"no_repeat_ngram_size": 1, "min_new_tokens": 4}])
def test_the_models_own_generation_config_counts_but_not_in_training(settings):
    model, requests = model_of("llama", **settings), requests_for()
    generator, unchanged = Generator(network_of(model), CPU, STOPS), plain_answers(model_of("llama"), requests)

    assert generator.answer(requests) == plain_answers(model, requests) != unchanged
    assert generator.answer(requests, is_plain=True) == unchanged


def _own_answers(family, spare, strategy):
    parallel.start_rank(60)
    network = network_of(model_of(family))
    settings = llmft.config.schema.FSDPConfig(sharding_strategy=strategy)
    llmft.apply_fsdp_plan(network, llmft.build_fsdp_plan(network.model, settings, world_size=3), CPU)
    with torch.no_grad():
        network(network.collate([]))
    generator, random_state = Generator(network, CPU, STOPS, spare), torch.get_rng_state()
    # The last rank has nothing to answer.
    own = requests_for(samples=2)[parallel.rank() :: 2] if parallel.rank() < 2 else []
    answers = [generator.answer(own, temperature) for temperature in (0, 0.8)]
    assert torch.equal(torch.get_rng_state(), random_state)
    return answers, generator.description


@pytest.mark.sweep(quick="mistral-0", ci="t5-0")
@pytest.mark.parametrize("strategy", ["FULL_SHARD", "NO_SHARD"])
@pytest.mark.parametrize("spare", [0, math.inf])
@pytest.mark.parametrize("family", families("mistral", "llama", "qwen3_5_text", "t5"))
def test_three_ranks_give_one_ranks_answers_whether_or_not_the_weights_fit(family, spare, strategy):
    (first, words), (second, _), (third, _) = run_ranks(3, _own_answers, family, spare, strategy)
    model, requests = model_of(family), requests_for(samples=2)
    expected = plain_answers(model, requests), Generator(network_of(model), CPU, STOPS).answer(requests, 0.8)

    assert ("each token gathers" in words) == (spare == 0)
    assert (first, second, third) == ([each[::2] for each in expected], [each[1::2] for each in expected], [[], []])


def test_sampled_answers_have_the_models_frequencies():
    model, prompt, count, temperature = model_of("llama"), (5, 9, 77), 6000, 0.7
    requests = [Request(prompt, 2, seed_of(at)) for at in range(count)]
    first, second = torch.tensor(
        [[*each, 2][:2] for each in Generator(network_of(model), CPU).answer(requests, temperature)]
    ).T
    with torch.no_grad():
        chances = (
            model(torch.tensor([[*prompt, token] for token in range(VOCAB_SIZE)])).logits.double() / temperature
        ).softmax(2)
    after = chances[:, -1].index_copy(0, torch.tensor([2]), torch.eye(VOCAB_SIZE).double()[2:3])

    assert _is_likely(first, chances[0, -2])
    assert _is_likely(second, chances[0, -2] @ after)


def test_draws_from_a_large_vocabulary_have_its_frequencies():
    logits = 2 * torch.randn(700, generator=torch.Generator().manual_seed(0))
    tokens = torch.cat([draw(logits.expand(4000, -1), torch.arange(4000), step) for step in range(5)])

    assert _is_likely(tokens, logits.double().softmax(0))


def _is_likely(tokens, chances):
    counts, expected = tokens.bincount(minlength=len(chances)).double(), chances * len(tokens)
    is_rare = expected < 5
    pooled = [torch.cat([each[~is_rare], each[is_rare].sum(0, keepdim=True) + 1e-9]) for each in (counts, expected)]
    statistic = ((pooled[0] - pooled[1]).square() / pooled[1]).sum()
    return torch.special.gammaincc(statistic.new_tensor((len(pooled[0]) - 1) / 2), statistic / 2) > 1e-3


def test_a_prompt_runs_once_for_all_its_samples_and_a_row_leaves_when_it_ends():
    model, shapes = model_of("llama"), []
    generator = Generator(network_of(model), CPU, STOPS)
    model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape))
    answers = generator.answer(requests_for(3, samples=8), 1.0, is_plain=True)

    assert shapes[0][0] == 3
    assert sum(rows for rows, _ in shapes[1:]) == sum(len(answer) - 1 for answer in answers)


def test_a_batch_that_runs_out_of_memory_is_halved():
    def refuse_many(module, inputs):
        if len(inputs[0]) > 4:
            raise torch.OutOfMemoryError

    model, requests = model_of("llama"), requests_for()
    expected, generator = plain_answers(model, requests), Generator(network_of(model), CPU, STOPS)
    model.get_input_embeddings().register_forward_pre_hook(refuse_many)

    assert generator.answer(requests) == expected


def _on_a_gpu(family, dtype):
    sizes = {"head_dim": 64} if family in ("llama", "gpt_oss") else {}
    model, requests, device = model_of(family, sizes=sizes), requests_for(20, samples=8), torch.device("cuda", 0)
    expected = Generator(network_of(copy.deepcopy(model)), CPU, STOPS).answer(requests, 1.0, is_plain=True)
    network = network_of(model.cuda())
    network.use(FastPaths(dtype), [])
    generator, before = Generator(network, device, STOPS), [weight.clone() for weight in model.parameters()]
    answers = [generator.answer(requests, 1.0, is_plain=True) for _ in range(2)]
    assert all(map(torch.equal, before, model.parameters()))
    assert answers[0] == answers[1]
    return generator.description, sum(ours == theirs for ours, theirs in zip(answers[0], expected, strict=True)) / len(
        expected
    )


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "dtype"),
    [
        *((name, torch.float32) for name in ("llama", "gemma2", "gemma4_text", "qwen3_5_text")),
        ("llama", torch.bfloat16),
    ],
)
def test_cuda_graphs_give_a_cpus_answers(family, dtype):
    [(description, share)] = run_ranks(1, _on_a_gpu, family, dtype, gpu=True)

    assert description == "in batches, from CUDA graphs"
    assert share == 1 if dtype == torch.float32 else share > 0.5
