"""Each part of CCFormer against a slow, literal version of its equation."""

import math
from itertools import product

import pytest
import torch
from torch.nn.functional import silu
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from ccformer.model.base import Events, Query
from ccformer.model.ccformer import CCFormer, TaskHeads
from ccformer.model.config import PRESETS, ModelConfig
from ccformer.model.cross_field import CrossFieldAttention
from ccformer.model.layers import rms_norm
from ccformer.model.registry import build_model
from ccformer.model.sequence import Compression, SubspaceMixing, TemporalPositionalEncoding
from support.models import (
    SLOTS,
    D,
    M,
    N,
    attend,
    make_config,
    make_inputs,
    randn,
    randomize_weights,
)


def normalize(x):
    return x / math.sqrt(float((x * x).mean().detach()) + 1e-6)


def test_temporal_positional_encoding():
    layer, s = randomize_weights(TemporalPositionalEncoding(make_config())), randn(3 * M, D)
    times = randn(3 * M).exp().cumsum(0)
    alpha, beta, gamma = layer.log_alpha.exp(), layer.logit_beta.sigmoid(), layer.log_gamma.exp()
    expected = torch.zeros_like(s)
    for first, i, j in product(range(0, 3 * M, M), range(M), range(M)):
        gap = max(abs(times[first + i] - times[first + j]), 1e-4)
        expected[first + i] += (alpha * beta ** (gap**gamma) + layer.w[i - j + M - 1]) * s[
            first + j
        ]
    assert_close(layer(s[None], torch.diff(times, prepend=times[:1])[None])[0], expected)


def test_events_at_one_instant_give_finite_gradients():
    layer = randomize_weights(TemporalPositionalEncoding(make_config()))
    layer(randn(1, M, D), torch.zeros(1, M).double()).sum().backward()
    assert all(weight.grad.isfinite().all() for weight in layer.parameters())


def test_the_norm_is_the_same_in_training_and_has_the_right_gradient():
    x = randn(3, D).requires_grad_()
    assert_close(rms_norm(x), rms_norm(x.detach()))
    assert torch.autograd.gradcheck(rms_norm, x)


def test_subspace_mixing():
    layer, s = randomize_weights(SubspaceMixing(make_config())), randn(3 * M, D)
    expected = torch.zeros_like(s)
    for p, c in product(range(3), range(D // N)):
        index = slice(p * M, (p + 1) * M), slice(c * N, (c + 1) * N)
        x = s[index].flatten()
        z = (silu(x @ layer.w_gate[c]) * (x @ layer.w_value[c])) @ layer.w_out[c]
        expected[index] = z.reshape(M, N)
    assert_close(layer(s[None], None)[0], expected)


@pytest.mark.parametrize(("k", "s"), [(3, 2), (2, 2), (5, 2), (5, 4)])
def test_compression(k, s):
    layer, tokens = randomize_weights(Compression(make_config(kernel=k, stride=s))), randn(8, D)
    expected = torch.zeros(8 // s, D).double()
    for out, tap in product(range(8 // s), range(k)):
        if (source := out * s + s - k + tap) >= 0:
            expected[out] += layer.conv.weight[:, :, tap] @ tokens[source]
    assert_close(layer(tokens[None], torch.zeros(1, k - s, D))[0], expected)


@pytest.mark.parametrize("recency", [True, False])
def test_cross_field_attention(recency):
    layer, length = randomize_weights(CrossFieldAttention(make_config(recency_bias=recency))), 5
    u, t, k_s, v_s = randn(3, D), randn(4, D), randn(8, D), randn(8, D)
    history, _ = make_inputs(length - 1, 8)

    def bias(head, j):
        if not recency:
            return 0
        position, age = math.log1p(length - 1 - j), math.log1p(history.ages_BL[0, j])
        return -layer.recency.a[head] * position - layer.recency.b[head] * age

    def swiglu(network, x):
        return x + network.out(silu(network.gate(normalize(x))) * network.value(normalize(x)))

    def from_s(query):
        return attend(query, k_s[:length], v_s[:length], bias)

    users, targets = [swiglu(layer.swiglu_u, x) for x in u], [swiglu(layer.swiglu_t, x) for x in t]
    update = layer.update
    k_u, v_u = ([w(normalize(x)) for x in users] for w in (update.w_uk, update.w_uv))
    expected_u = [x + layer.w_uo(from_s(layer.w_uq(normalize(x)))) for x in users]
    expected_t = [
        x
        + update.w_to(
            torch.cat(
                [from_s(layer.w_ts(normalize(x))), attend(update.w_tu(normalize(x)), k_u, v_u)]
            )
        )
        for x in targets
    ]
    new_u, new_t = layer(u[None], t[None], k_s[None], v_s[None], history.ages_BL, history.mask_BL)
    assert_close(new_u[0], torch.stack(expected_u))
    assert_close(new_t[0], torch.stack(expected_t))


def test_each_task_has_a_head_of_its_own():
    heads, t, request = randomize_weights(TaskHeads(make_config())), randn(D), randn(2 * D)
    hidden = silu(heads.from_candidate(t) + heads.from_request(request)).split(D)
    expected = [hidden[task] @ heads.w_out[task] + heads.bias[task] for task in range(2)]
    assert_close(heads(t[None, None], request[None, None])[0, 0], torch.stack(expected))


def test_a_merged_token_carries_its_newest_time():
    model, (history, query) = randomize_weights(CCFormer(make_config())), make_inputs(10, 16)
    captured = {}
    model.sequence_blocks[1].register_forward_pre_hook(
        lambda _, args: captured.update(gaps=args[2])
    )
    model.cross_fields[1].register_forward_pre_hook(lambda _, args: captured.update(ages=args[4]))
    model(history, query)
    ages = history.ages_BL[0, [1, 3, 5, 7, 9, 10]]
    assert_close(captured["ages"][0, :6], ages)
    assert_close(captured["gaps"][0, 1:6], -ages.diff())


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"temporal_encoding": False},
        {"mixing": "none"},
        {"mixing": "attention"},
        {"compression": False},
        {"kernel": 5, "stride": 3},
        {"blocks": 1},
        {"model": "dlrm"},
    ],
    ids=str,
)
def test_padding_and_other_candidates_change_no_score(changes):
    model = randomize_weights(build_model(make_config(**changes)))
    short = model.alignment
    for events in (0, 1, short - 1):
        history, query = make_inputs(events, 3 * short)
        truncated = Events(*(x[:, :short] for x in history))
        alone = Query(query[0], query[1][:, 1:2], query[2], truncated.ages_BL, truncated.mask_BL)
        assert_close(model(truncated, alone), model(history, query)[:, 1:2])


def test_paper_exact_turns_off_every_addition():
    config = make_config(paper_exact=True)
    assert not config.live_counters
    assert not any("recency" in name for name in CCFormer(config).state_dict())


def test_the_dlrm_has_a_twentieth_of_the_compute_of_one_ccformer_sample():
    def count_flops(name):
        model = build_model(ModelConfig(model=name, **SLOTS, **PRESETS["standard"])).eval()
        per_position = torch.ones(1, 1024)
        history = Events(torch.ones(1, 1024, 128), torch.ones(1, 1024, 2), *[per_position] * 3)
        embeddings = (torch.ones(1, 1, 128), torch.ones(1, 1, 2, 128), torch.ones(1, 1, 1, 128))
        with FlopCounterMode(display=False) as counter:
            encoded = model.encode_history(history)
            shared = counter.get_total_flops()
            model.score_candidates(Query(*embeddings, per_position, per_position), encoded)
        return counter.get_total_flops() - (shared if name == "dlrm" else 0)

    assert count_flops("ccformer") / count_flops("dlrm") == pytest.approx(20, rel=0.05)
