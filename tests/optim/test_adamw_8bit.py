"""The 8-bit optimizer, against torch's AdamW."""

import copy

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from llmft.kernels.moments_8bit import Moments, decode, step_in_torch
from llmft.optim import adamw_8bit
from llmft.optim.adamw_8bit import AdamW8bit
from tests.support.jobs import whole
from tests.support.ranks import run_ranks

SETTINGS = {"lr": 1e-2, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.1}
SHAPES = [(65, 100), (6, 1024), (2, 300), (5, 4, 40), (7, 3), (50,)]


def noisy_gradients(shape, steps):
    generator = torch.Generator().manual_seed(0)
    trend, sizes = torch.randn(shape, generator=generator), torch.randn(shape, generator=generator).exp()
    return [(0.3 * trend + torch.randn(shape, generator=generator)) * sizes for _ in range(steps)]


def follow(optimizer_class, gradients, place=torch.clone, **settings):
    weight = torch.nn.Parameter(place(torch.zeros_like(gradients[0])))
    optimizer = optimizer_class([weight], **SETTINGS | settings)
    for gradient in gradients:
        weight.grad = place(gradient)
        optimizer.step()
    return whole(weight), {name: whole(value) for name, value in optimizer.state[weight].items()}


def distance(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize(("steps", "tolerance"), [(1, 1e-6), (100, 0.05)])
def test_the_weights_follow_adamw(shape, steps, tolerance):
    """Neighbouring codes of a typical value here are 3% apart."""
    gradients = noisy_gradients(shape, steps)

    assert distance(follow(AdamW8bit, gradients)[0], follow(torch.optim.AdamW, gradients)[0]) < tolerance


def test_weights_with_tiny_gradients_learn_like_their_neighbours():
    sizes = torch.logspace(0, -6, 128)
    gradients = [(1 + gradient.sign() / 2) * sizes for gradient in noisy_gradients((64, 128), 50)]

    moved, expected = (follow(kind, gradients, eps=1e-12)[0] for kind in (AdamW8bit, torch.optim.AdamW))

    assert (moved.mean(0) / expected.mean(0)).tolist() == pytest.approx([1] * 128, abs=0.1)


@pytest.mark.sweep
def test_a_second_moment_decays_although_each_step_is_below_one_code():
    loud, quiet = torch.ones(1, 128), torch.tensor([[1.0] + [0.0] * 127])
    gradients = [loud] * 1000 + [quiet] * 1000

    state = follow(AdamW8bit, gradients)[1]
    root = decode(Moments(*(state[name] for name in Moments._fields)))[1].flatten()

    # A code that stuck would be 1.5 times too large.
    shares = root / follow(torch.optim.AdamW, gradients)[1]["exp_avg_sq"].sqrt()[0]
    assert shares.mean() == pytest.approx(1, abs=0.01)
    assert shares.tolist() == pytest.approx([1] * 128, abs=0.1)


def test_a_weight_without_a_gradient_stays_put():
    weight, state = follow(AdamW8bit, [torch.zeros(3, 200)] * 3)

    assert not weight.any()
    assert not any(state[name].any() for name in Moments._fields)


def test_the_state_takes_under_2_1_bytes_a_weight():
    state = follow(AdamW8bit, [torch.ones(64, 576)])[1]

    assert sum(value.nbytes for value in state.values()) / (64 * 576) < 2.1


def test_a_state_dict_loads_with_its_codes_intact():
    first, second = noisy_gradients((4, 200), 2)
    weight = torch.nn.Parameter(torch.zeros(4, 200))
    before, after = AdamW8bit([weight], **SETTINGS), AdamW8bit([weight])
    weight.grad = first
    before.step()
    after.load_state_dict(copy.deepcopy(before.state_dict()))
    weight.grad = second
    after.step()

    assert torch.equal(weight, follow(AdamW8bit, [first, second])[0])


def _follow_sharded():
    torch.distributed.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (torch.distributed.get_world_size(),))
    return [
        follow(AdamW8bit, noisy_gradients(shape, 3), lambda tensor: distribute_tensor(tensor, mesh, [Shard(0)]))
        for shape in SHAPES
    ]


@pytest.mark.sweep
@pytest.mark.parametrize("ranks", [2, 3])
def test_the_state_does_not_depend_on_the_world_size(ranks):
    expected = [follow(AdamW8bit, noisy_gradients(shape, 3)) for shape in SHAPES]

    torch.testing.assert_close(run_ranks(ranks, _follow_sharded)[0], expected, rtol=1e-6, atol=0)


def _kernel_beside_torch():
    from llmft.kernels.moments_8bit_triton import step_in_triton

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    assert device.type == "cpu" or adamw_8bit.fastest_step(device) is step_in_triton
    results = []
    for shape in SHAPES[:4]:
        gradients = [gradient.index_fill(0, torch.tensor(1), 0) for gradient in noisy_gradients(shape, 4)]
        for step in (step_in_triton, step_in_torch):
            adamw_8bit.fastest_step = lambda device, step=step: step
            results.append(follow(AdamW8bit, gradients, lambda tensor: tensor.to(device)))
    return list(zip(results[::2], results[1::2], strict=True))


@pytest.mark.parametrize(
    "where", [pytest.param("interpreter", marks=pytest.mark.slow), pytest.param("gpu", marks=pytest.mark.gpu)]
)
def test_the_triton_kernel_equals_the_plain_step(where, monkeypatch):
    """Rounding can flip a code now and then."""
    pytest.importorskip("triton")
    if where == "interpreter":
        monkeypatch.setenv("TRITON_INTERPRET", "1")
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    # A new process either way: Triton reads its setting when it is first imported.
    [pairs] = run_ranks(1, _kernel_beside_torch, gpu=True)

    for (weight, state), (plain_weight, plain_state) in pairs:
        assert distance(weight, plain_weight) < 1e-3
        for name in ("ratio_codes", "root_codes"):
            assert (state[name] != plain_state[name]).float().mean() < 0.01
