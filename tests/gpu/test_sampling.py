"""The sampling kernels against the host's sampler."""

import numpy as np
import pytest
import torch

from nereid.options import Options
from support import sampling as checks

# The interpreter's NumPy warns of what a GPU computes and discards.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture
def kernels():
    from nereid.ops.cuda.sampling import CudaSampling

    return CudaSampling()


@pytest.fixture(params=[4999, 128256, 151936])
def size(request, device):
    if device.type == "cpu" and request.param > 5000:
        pytest.skip("too slow to interpret")
    return request.param


@pytest.mark.parametrize("kind", ["spread", "banned", "tied", "flat", "clustered"])
def test_every_cutoff_draws_the_hosts_token(kernels, device, size, kind):
    is_slow = device.type == "cpu"
    if is_slow and kind not in ("tied", "banned"):
        pytest.skip("too slow to interpret")
    options = checks.every_option([1.5] if is_slow else [0.3, 0.7, 1, 2.5])
    options = options[::3] if is_slow and kind == "banned" else options
    logits = np.stack([checks.random_logits(size, seed, kind) for seed in range(len(options))])
    if not is_slow:
        checks.assert_draws_as_the_host(kernels, device, logits, options)
    # Among many distinct scores, rounding may decide whether the last is kept.
    if size < 5000 or kind in ("banned", "tied"):
        checks.assert_cuts_where_the_host_does(kernels, device, logits, options)


def test_a_mixed_batch_with_edits_draws_the_hosts_tokens(kernels, device, size):
    rows = 6 if device.type == "cpu" else 300
    usual = Options(temperature=0.7, top_k=20, top_p=0.8), Options(temperature=0.6, top_p=0.9)
    options = [(*usual, Options(temperature=0))[row % 3] for row in range(rows)]
    logits = np.stack([checks.random_logits(size, seed) for seed in range(rows)])
    edits = [checks.random_edits(size, seed) for seed in range(rows)]
    checks.assert_draws_as_the_host(kernels, device, logits, options, edits)


def test_edits_give_the_hosts_scores_bit_for_bit(kernels, device, size):
    checks.assert_edits_as_the_host(kernels, device, size, rows=5, seen=size // 4)


def test_rows_without_a_finite_score_are_marked(kernels, device):
    checks.assert_faults_are_marked_and_bans_kept(kernels, device)


def test_greedy_rows_take_the_first_of_the_best_logits(ops, device, size):
    logits = torch.randn(3 if device.type == "cpu" else 1024, size, device=device).round()
    logits[0, -1] = logits[1, 0] = 9
    chosen = torch.zeros(len(logits), dtype=torch.int32, device=device)
    ops.sampling.choose_best(logits.to(ops.dtype), chosen)
    assert chosen.tolist() == logits.cpu().numpy().argmax(1).tolist()
