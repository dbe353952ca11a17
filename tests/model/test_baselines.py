"""Each comparison model against a slow, literal version of its key equation."""

import math
from itertools import combinations

import pytest
import torch
from torch.nn.functional import cosine_similarity, gelu, layer_norm, silu, softplus
from torch.testing import assert_close

from ccformer.model.base import Events, Query
from ccformer.model.layers import GAIN, build_candidate_tokens, rms_norm
from ccformer.model.registry import MODELS, build_model
from ccformer.training.study.variants import PAPER_BASELINES
from support.models import HEADS, D, attend, make_config, make_inputs, randn, randomize_weights
from support.versions import export_random_version

EVENT_COUNT, MAX_LENGTH = 10, 12


def run_model(name):
    """Return a model, a padded query, its logits, and the tokens of the unpadded history."""
    model = randomize_weights(build_model(make_config(model=name, history=MAX_LENGTH)))
    events, query = make_inputs(EVENT_COUNT, 16)
    return model, query, model(events, query)[0], model.event_tokens(events)[0, : EVENT_COUNT + 1]


def test_hstu_is_one_causal_pass_over_the_history_and_a_candidate():
    model, query, logits, tokens = run_model("hstu")
    for c, actual in zip(build_candidate_tokens(query)[0], logits, strict=True):
        own = c + model.user(query.user_BFD.flatten())
        x = torch.cat([tokens, own[None]])
        for layer in model.layers:
            normed = layer_norm(x, [D], eps=1e-6)
            projected = silu(torch.cat([layer.w_uq(normed), layer.w_kv(normed)], 1))
            u, q, k, v = projected.reshape(len(x), 4, HEADS, -1).unbind(1)
            z = torch.zeros_like(u)
            for i in range(len(x)):
                for j in range(i + 1):
                    a = silu((q[i] * k[j]).sum(1, keepdim=True) + layer.p[i - j]) / MAX_LENGTH
                    z[i] += a * v[j]
            x = x + layer.w_out(u.flatten(1) * layer_norm(z.flatten(1), [D], eps=1e-6))
        y = model.norm(x[-1])
        assert_close(actual, model.head(torch.cat([y, y * model.item(c)])))


def test_onetrans_is_one_causal_pyramid_over_the_history_and_a_candidates_tokens():
    model, query, logits, tokens = run_model("onetrans")
    assert model.pyramid == [12, 8, 4]
    shared = model.from_user(query.user_BFD.flatten())
    shared = shared + model.from_context(query.context_BCFD.flatten())
    for item, actual in zip(query.candidates_BCFD[0].sum(1), logits, strict=True):
        s = tokens
        ns = model.auto_split(gelu((shared + model.from_item(item)) * GAIN)).reshape(-1, D)
        ns = ns + (item + query.context_BCFD[0, 0].sum(0)) * GAIN
        for block, own in enumerate(model.candidate_layers):
            qkv = torch.stack([rms_norm(x) @ w for x, w in zip(ns, own.w_qkv, strict=True)])
            q, own_k, own_v = qkv.split(D, 1)
            k = torch.cat([model.w_k[block](rms_norm(s)), own_k])
            v = torch.cat([model.w_v[block](rms_norm(s)), own_v])
            new = []
            for i, x in enumerate(ns):
                x = x + own.w_out(attend(q[i], k[: len(s) + i + 1], v[: len(s) + i + 1]))
                new.append(x + gelu(rms_norm(x) @ own.w_1[i]) @ own.w_2[i])
            ns = torch.stack(new)
            if block < 2:
                layer, new = model.sequence_layers[block], []
                for i in range(len(s) - model.pyramid[block + 1], len(s)):
                    x = s[i] + own.w_out(attend(layer.w_q(rms_norm(s[i])), k[: i + 1], v[: i + 1]))
                    new.append(x + layer.ffn(rms_norm(x)))
                s = torch.stack(new)
        assert_close(actual, model.head(rms_norm(ns).flatten()))


def test_stca_equals_the_papers_reordered_attention():
    model, query, logits, tokens = run_model("stca")
    summaries = []
    for c in build_candidate_tokens(query)[0]:
        fused, read = c, [c]
        for i, f in enumerate(model.f):
            x, heads = f(tokens), []
            weights = (w[i].weight.chunk(HEADS) for w in (model.w_q, model.w_k, model.w_v))
            for w_q, w_k, w_v in zip(*weights, strict=True):
                u = (w_q @ f(fused)) @ w_k
                heads.append(w_v @ ((x @ u / math.sqrt(D / HEADS)).softmax(0) @ x))
            read.append(model.w_o[i](torch.cat(heads)))
            fused = model.w_c[i](torch.cat(read))
        summaries.append(fused + model.f_z(fused))
    assert_close(logits, model.head(query, torch.stack(summaries)[None])[0])


def test_din_weighs_events_by_an_mlp_of_four_parts():
    model, query, logits, tokens = run_model("din")
    w_difference = randn(80, D)  # Any weights on c - e can be moved onto c and e.
    w_c, w_e = model.from_candidate.weight - w_difference, model.from_event.weight + w_difference
    first = torch.cat([w_c, w_e, w_difference, model.from_product.weight], 1)
    events, interests = tokens, []
    for c in build_candidate_tokens(query)[0]:
        pairs = torch.stack([torch.cat([c, e, c - e, c * e]) for e in events])
        weights = model.rest(pairs @ first.T + model.from_event.bias)[:, 0]
        interests.append(weights.softmax(0) @ events)
    assert_close(logits, model.head(query, torch.stack(interests)[None])[0])


def test_deepfm_sums_every_pair_of_fields_once():
    model, query, logits, tokens = run_model("deepfm")
    weight = torch.cat([layer.weight for layer in model.linear], 1)
    for item, actual in zip(query.candidates_BCFD[0], logits, strict=True):
        fields = [tokens.mean(0) / GAIN, *query.user_BFD[0], *query.context_BCFD[0, 0], *item]
        linear = weight @ torch.cat(fields) + sum(layer.bias for layer in model.linear)
        pairs = sum(model.pairs_to_tasks(a * b) for a, b in combinations(fields, 2))
        assert_close(actual, linear[-2:] + pairs + model.deep(linear[:-2]))


def test_sasrec_reads_causal_self_attention_at_the_newest_event():
    model, query, logits, tokens = run_model("sasrec")
    x = tokens
    for block in model.blocks:
        q, k, v = (w(block.attention_norm(x)) for w in (block.w_q, block.w_k, block.w_v))
        x = x + torch.stack([attend(q[i], k[: i + 1], v[: i + 1]) for i in range(len(x))])
        x = x + block.ffn(block.ffn_norm(x))
    assert_close(logits, model.head(query, model.norm(x[-1])[None, None])[0])


def test_mimn_reads_erases_and_adds_for_each_event():
    model, query, logits, tokens = run_model("mimn")

    def step(x, hidden, read, memory):
        hidden = model.controller(torch.cat([x, read]), hidden)
        read_key, write_key, add, erase, betas = model.emit(hidden).split([D, D, D, D, 2])
        w_read, w_write = (
            (
                2
                * (1 + softplus(beta))
                * sum(cosine_similarity(key.tanh()[None], m) / 2 for m in (memory, model.keys))
            ).softmax(0)
            for key, beta in zip((read_key, write_key), betas, strict=True)
        )
        written = memory * (1 - w_write.outer(erase.sigmoid())) + w_write.outer(add.tanh())
        return hidden, w_read @ memory, written, add.tanh()

    state, adds = (0 * tokens[0], 0 * tokens[0], model.first_memory), []
    for event in tokens:
        *state, add = step(event, *state)
        adds.append(add)
    candidates = build_candidate_tokens(query)[0]
    out = torch.stack([model.output(torch.cat(step(c, *state)[:2])) for c in candidates])
    pooled = [x.mean(0)[None, None] for x in (tokens, torch.stack(adds))]
    assert_close(logits, model.head(query, out[None], *pooled)[0], atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("name", PAPER_BASELINES)
@pytest.mark.parametrize("count", [0, 21])
def test_padding_other_candidates_and_other_requests_change_no_score(name, count):
    model = randomize_weights(build_model(make_config(model=name, history=48)))
    (events, query), other = make_inputs(count, 48), make_inputs(47, 48)
    both = [
        Events(*map(torch.cat, zip(other[0], events, strict=True))),
        Query(*map(torch.cat, zip(other[1][:5], query[:5], strict=True))),
    ]
    length = 32 if count else 16
    short = Events(*(x[:, :length] for x in events))
    alone = Query(query.user_BFD, query.candidates_BCFD[:, 1:2], query.context_BCFD, *short[3:])
    assert_close(model(*both)[1, 1], model(short, alone)[0, 0])


@pytest.mark.parametrize("name", PAPER_BASELINES)
def test_every_input_and_parameter_has_a_gradient(name):
    config = make_config(model=name, history=MAX_LENGTH, counter_count=5)
    model = randomize_weights(build_model(config))
    events, query = make_inputs(EVENT_COUNT, 16)
    query = query._replace(counters_BCN=randn(1, 3, 5))
    inputs = [x.requires_grad_() for x in (*events[:4], *query[:3], query.counters_BCN)]
    gradients = torch.autograd.grad(model(events, query).sum(), [*inputs, *model.parameters()])
    assert all(gradient.isfinite().all() and gradient.any() for gradient in gradients)


@pytest.mark.parametrize("name", MODELS)
def test_counters_change_only_their_own_candidates_score(name):
    model = randomize_weights(build_model(make_config(model=name, counter_count=5)))
    (events, query), counters_BCN = make_inputs(EVENT_COUNT, 16), randn(1, 3, 5)
    before = model(events, query._replace(counters_BCN=counters_BCN))
    counters_BCN[0, 1] += 1
    after = model(events, query._replace(counters_BCN=counters_BCN))
    assert ((before - after)[0].abs().amax(1) > 1e-9).tolist() == [False, True, False]


@pytest.mark.parametrize("name", [name for name in PAPER_BASELINES if MODELS[name].exportable])
def test_every_engine_gives_the_trained_scores(tmp_path, name):
    manifest = export_random_version(tmp_path, model=name, width=16, blocks=2, history=72)
    errors = {engine: actual.error for engine, actual in manifest.parity.items()}
    fp32 = [error for engine, error in errors.items() if "fp32" in engine]
    assert len(fp32) == 3
    assert max(fp32) < 1e-5
    assert manifest.refused_precisions == []
