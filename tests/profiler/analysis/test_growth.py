import random

import pytest

from minitrain.profiler.analysis.growth import TensorTrend
from minitrain.profiler.analysis.modules import fold
from minitrain.profiler.analysis.process import process_growth
from minitrain.profiler.run.records import Step
from minitrain.profiler.views.dashboard.data import thin
from tests.helpers import MIB


def growth(sizes):
    trend = TensorTrend()
    for number, size in enumerate(sizes):
        trend.add(Step(number, "train", {}, end_bytes=size, blocks=10))
    return trend.growth()


@pytest.mark.parametrize("seed", range(20))
def test_any_regular_leak_is_found_with_its_rate_and_start(seed):
    rng = random.Random(seed)
    quiet, interval, size = rng.randint(1, 500), rng.choice([1, 1, 3, 50]), rng.randint(1, MIB)
    length = interval * rng.choice([6, 100, 10_000 // interval]) + rng.randrange(interval)
    found = growth([MIB] * quiet + [MIB + size * (n // interval) for n in range(length)])
    assert found.bytes_per_step == pytest.approx(size / interval)
    assert found.timing.since == pytest.approx(quiet, abs=interval)


def test_noise_is_almost_never_growth():
    rng = random.Random(0)
    series = ([rng.randint(1, MIB) for _ in range(rng.randint(10, 200))] for _ in range(1000))
    assert sum(growth(sizes) is not None for sizes in series) <= 1


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        (lambda n: n * MIB, MIB),
        (lambda n: min(n, 60) * MIB, None),
        (lambda n: (n > 70) * 500 * MIB, None),
        (lambda n: n * 1000, None),
    ],
)
def test_process_growth_must_be_large_and_go_on(size, expected):
    steps = [Step(n, "train", {}, process_bytes=400 * MIB + size(n)) for n in range(100)]
    assert (process_growth(steps, True) or (0, None))[1] == expected


@pytest.mark.parametrize("seed", range(5))
def test_thinning_keeps_a_one_step_spike(seed):
    rng = random.Random(seed)
    values = [rng.randint(10, 20) for _ in range(rng.randint(1, 20_000))]
    values[spike := rng.randrange(len(values))] = 99
    assert spike in thin(values, 100) and len(thin(values, 100)) <= 202


def test_thinning_keeps_a_spike_one_step_wide_and_a_jump_steep():
    values = [10 * MIB] * 6_050 + [20 * MIB] * 3_950
    values[3_333] = 50 * MIB
    assert {3_332, 3_333, 3_334, 6_049, 6_050} <= set(thin(values, 100))


def test_repeated_blocks_fold():
    names = ["h.3.mlp", "transformer.h.11", "0.attn", "2", "h.1.mlp.0", "layer1.conv2"]
    folded = ["h.*.mlp", "transformer.h.*", "*.attn", "2", "h.*.mlp.0", "layer1.conv2"]
    assert [fold(name) for name in names] == folded


@pytest.mark.parametrize("seed", range(10))
def test_a_leak_is_found_under_the_noise_of_varying_batches(seed):
    rng = random.Random(seed)
    noise = rng.randint(2, 8) * MIB
    found = growth([n * MIB + rng.randrange(noise) for n in range(200)])
    assert found.bytes_per_step == pytest.approx(MIB, rel=0.05)


@pytest.mark.parametrize(("new_every", "grows_every", "rate"), [(350, 4, 2 * MIB), (20, 20, None)])
def test_rare_new_shapes_explain_only_the_growth_at_their_own_steps(new_every, grows_every, rate):
    sizes = [(400 + 8 * (n // grows_every)) * MIB for n in range(400)]
    steps = [
        Step(n, "train", {}, process_bytes=size, batch_shape=[16 if n % new_every else n])
        for n, size in enumerate(sizes)
    ]
    assert (process_growth(steps, True) or (0, None))[1] == rate


def test_a_passing_buffer_at_each_new_shape_does_not_hide_growth():
    sizes = [(400 + n + 80 * (n % 25 == 24)) * MIB for n in range(400)]
    steps = [
        Step(n, "train", {}, process_bytes=size, batch_shape=[n if n % 25 == 24 else 16])
        for n, size in enumerate(sizes)
    ]
    assert process_growth(steps, True)[1] == MIB


@pytest.mark.parametrize("between", [{}, {"backward": None}])
@pytest.mark.parametrize("updates", [range(20), [3], range(0, 300, 100), range(290, 300)])
def test_a_leak_is_found_and_dated_however_seldom_the_optimizer_runs(updates, between):
    trend = TensorTrend()
    for number in range(300):
        phases = {"optimizer": None} if number in updates else between
        trend.add(Step(number, "train", phases, end_bytes=MIB * max(20, number), blocks=10))
    assert (trend.growth().bytes_per_step, trend.growth().timing.since) == (MIB, 20)


def test_episodes_that_get_longer_are_rarely_a_leak_and_rarely_hide_one():
    def grows(seed, leaked):
        rng, trend = random.Random(seed), TensorTrend()
        for number in range(130):
            blocks = round((10 + 2 * number) * rng.uniform(1, 3)) + leaked * number
            trend.add(Step(number, "train", {}, end_bytes=4 * blocks, blocks=blocks))
        return trend.growth() is not None

    assert sum(grows(seed, 0) for seed in range(100)) <= 2
    assert sum(grows(seed, 20) for seed in range(100)) >= 80


@pytest.mark.parametrize("seed", range(5))
def test_small_tensors_that_come_and_go_do_not_hide_a_large_leak(seed):
    rng, trend = random.Random(seed), TensorTrend()
    for number in range(60):
        episode = rng.randint(10, 100)
        size = number * MIB + episode * MIB // 32
        trend.add(Step(number, "train", {}, end_bytes=size, blocks=3 * number + episode))
    assert trend.growth() is not None
