"""Whole plans: lowering, exact extension, validation, and parity on trained weights."""

import functools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ccformer.export.reference import compute_torch_scores, make_synthetic_request
from ccformer.features.encoder import EncodedHistory
from ccformer.model.base import Events, Query
from ccformer.model.lowering import LoweringError, lower_model
from ccformer.runtime.artifacts.embedding_table import Int8Table
from ccformer.runtime.engines.batched.interpreter import PlanInterpreter
from ccformer.runtime.engines.fused import instruction_sets
from ccformer.runtime.engines.fused.kernels.base import Target
from ccformer.runtime.engines.fused.program import ModuleBuilder
from ccformer.runtime.engines.fused.runner import PlanRunner
from ccformer.runtime.plan.graph import HISTORY_INPUTS, SCORING_INPUTS, Graph
from ccformer.runtime.plan.tensors import PlanError
from support.versions import make_random_parts

HOST_SETS = instruction_sets.list_host_instruction_sets()
ISA = HOST_SETS[0] if HOST_SETS else instruction_sets.INSTRUCTION_SETS[-1].emulate()
MODELS = {
    "default": {},
    "deep": {"blocks": 8, "history": 1024, "paper_exact": True, "has_counters": False},
    "odd sizes": {
        **{"width": 18, "heads": 3, "group_events": 3, "group_channels": 6, "history": 100},
        **{"kernel": 5, "stride": 3, "user_tokens": 17},
    },
    "no sequence layers": {"temporal_encoding": False, "mixing": "none", "compression": False},
    "self-attention": {"mixing": "attention", "kernel": 2},
    "dlrm-kaggle": {"model": "dlrm-kaggle"},
}


@functools.cache
def build_runner(name):
    model, encoder, table = make_random_parts(**{"has_counters": True} | MODELS[name])
    for weight in model.parameters():  # No weight keeps an initial value that hides a term.
        weight.data += torch.randn_like(weight) * 0.03
    return model, encoder, table, PlanRunner(lower_model(model), table, Target(ISA, "int16"))


def score_request(runner, request, state=None):
    return runner.score_candidates(state or runner.encode_history(request.history, None), request)


def truncate_history(history, length):
    return EncodedHistory(*(array[:length].copy() for array in history))


@pytest.mark.parametrize("name", MODELS)
def test_plan_matches_pytorch(name):
    model, encoder, table, runner = build_runner(name)
    for event_count in (0, 1, 6, 17, 40, model.config.history - 1):
        request = make_synthetic_request(encoder, event_count, 261, model.alignment)
        expected = compute_torch_scores(model, table, request)
        assert np.ptp(expected, axis=0).min() > 5e-3
        assert score_request(runner, request) == pytest.approx(expected, abs=2e-4)


@pytest.mark.parametrize("name", MODELS)
@settings(max_examples=15)
@given(
    st.integers(1, 1024), st.lists(st.tuples(st.integers(-3, 9), st.integers(0, 80)), min_size=8)
)
def test_extended_state_scores_bit_identically(name, length, steps):
    """Each step changes the length, and edits an action at some distance from the end."""
    model, encoder, _, runner = build_runner(name)
    max_length, state = model.config.history, None
    request = make_synthetic_request(encoder, max_length - 1, 3, 1)
    for growth, distance in steps:
        length = (length + growth - 1) % max_length + 1
        request.history.actions[max(length - 1 - distance**3 // 6400, 0), 0] += 1
        history = truncate_history(request.history, length)
        state = runner.encode_history(history, state)
        actual = score_request(runner, request, state)
        assert (actual == score_request(runner, request._replace(history=history))).all()


def test_new_event_does_not_recompute_earlier_positions():
    _, encoder, _, runner = build_runner("deep")
    request = make_synthetic_request(encoder, 1000, 3, 1)
    expected = score_request(runner, request)
    state = runner.encode_history(truncate_history(request.history, 1000), None)
    history = truncate_history(request.history, 1001)
    history.rows[:990] = state.history.rows[:990] = 1  # Would change the scores if it were read.
    assert (score_request(runner, request, runner.encode_history(history, state)) == expected).all()


@pytest.mark.parametrize("name", MODELS)
def test_batched_interpreter_matches_pytorch(name):
    model, encoder, table, _ = build_runner(name)
    plan, max_length = lower_model(model), model.config.history
    interpreter = PlanInterpreter(plan, table, "cpu", torch.float32)
    for event_count in (0, 6, 40, max_length - 1):
        request = make_synthetic_request(encoder, event_count, 9, model.alignment)
        arrays = (
            *request.history.resize(max_length)[:4],
            request.user[None],
            request.context[None],
            *request[3:],
        )
        names = *HISTORY_INPUTS, *SCORING_INPUTS
        tensors = {name: torch.tensor(x)[None] for name, x in zip(names, arrays, strict=True)}
        tensors |= {name: tensors[name][..., None] for name in ("gaps", "ages")}
        interpreter.run_nodes(plan.graph.nodes, tensors, torch.tensor([event_count + 1]))
        actual = tensors[plan.graph.scoring[-1].name][0].numpy()
        assert actual == pytest.approx(compute_torch_scores(model, table, request), abs=1e-5)


def test_model_with_an_unsupported_layer_is_not_lowered():
    with pytest.raises(LoweringError, match="hstu"):
        lower_model(make_random_parts("hstu")[0])


@pytest.mark.parametrize("field", ["rows", "user", "context", "candidates"])
@pytest.mark.parametrize("is_negative", [False, True])
def test_index_outside_the_table_is_rejected(field, is_negative):
    _, encoder, table, runner = build_runner("default")
    request = make_synthetic_request(encoder, 9, 300, 1)
    indices = getattr(request.history if field == "rows" else request, field)
    indices.flat[-1] = -1 if is_negative else len(table.scales)
    with pytest.raises(IndexError, match="outside the embedding table"):
        score_request(runner, request)


def test_inputs_of_the_wrong_shape_or_type_are_rejected():
    _, encoder, _, runner = build_runner("default")
    request = make_synthetic_request(encoder, 9, 5, 1)
    history = request.history
    for invalid in (
        request._replace(candidates=request.candidates[:, 1:]),
        request._replace(candidates=request.candidates.astype(np.int64)),
        request._replace(counters=request.counters[1:]),
        request._replace(history=history._replace(gaps=history.gaps[1:])),
        request._replace(history=history._replace(ages=history.ages[1:])),
    ):
        with pytest.raises(ValueError, match="expected"):
            score_request(runner, invalid)
    with pytest.raises(ValueError, match=r"length 65 is outside 1\.\.64"):
        score_request(runner, make_synthetic_request(encoder, 64, 5, 1))
    with pytest.raises(ValueError, match="another model"):
        score_request(build_runner("deep")[3], request, runner.encode_history(history, None))


def test_plan_that_does_not_match_its_weights_or_table_is_rejected():
    model, _, table, _ = build_runner("default")
    plan, target = lower_model(model), Target(ISA, "int16")
    name, weight = next(iter(plan.weights.items()))
    without = {key: array for key, array in plan.weights.items() if key != name}
    for weights in (without, without | {name: weight[1:]}, without | {name: weight * np.nan}):
        with pytest.raises(PlanError, match=name):
            PlanRunner(plan._replace(weights=weights), table, target)
    with pytest.raises(PlanError, match="the table has shape"):
        PlanRunner(plan, table._replace(values=table.values[:, 1:]), target)
    text = plan.graph.model_dump_json()
    for old, new in (
        ('"width":32', '"width":48'),
        ('"gaps"', '"ages"'),
        ('"stride":2', '"stride":3'),
    ):
        graph = Graph.model_validate_json(text.replace(old, new, 1))
        with pytest.raises(PlanError, match=r"is invalid: .* \(operator=\w+\(.*inputs=\{"):
            PlanRunner(plan._replace(graph=graph), table, target)


@pytest.mark.skipif(not HOST_SETS, reason="needs LLVM's x86 back end")
@pytest.mark.parametrize(("index", "cpu"), [(0, "icelake-server"), (1, "alderlake")])
def test_vnni_program_compiles_for_its_cpu(index, cpu):
    target = Target(instruction_sets.INSTRUCTION_SETS[index], "int8")
    module = ModuleBuilder(lower_model(make_random_parts(blocks=1)[0]).graph, target).module
    machine = instruction_sets.create_target_machine(cpu)
    assembly = machine.emit_assembly(instruction_sets.optimize_module(module, machine))
    assert "vpdpbusd" in assembly
    assert "vpdpwssd" in assembly


def train_model(seed):
    """Learn whether a candidate is in the history, which needs sharp attention."""
    model, encoder, table = make_random_parts(tasks=("click",), seed=seed, has_counters=False)
    indices = np.arange(len(table.scales), dtype=np.int32)
    embedding = torch.nn.Embedding.from_pretrained(
        torch.tensor(table.dequantize_rows(indices)), False
    )
    optimizer = torch.optim.Adam([*model.parameters(), *embedding.parameters()], 1e-2)
    labels = torch.tensor([1.0, 0.0]).repeat_interleave(8).expand(16, -1)
    for _ in range(100):
        items = torch.randint(40, (16, 24, 1)).expand(-1, -1, encoder.item.column_count)
        history, candidates, times = items[:, :16], items[:, 8:], torch.rand(16, 16)
        events = Events(
            embedding(history).sum(2), torch.zeros(16, 16, 3), times, times, times * 0 + 1
        )
        shared = embedding(items[:, :1, :1] * 0)
        query = Query(shared[:, 0], embedding(candidates), shared, times, events.mask_BL)
        loss = torch.binary_cross_entropy_with_logits(model(events, query)[..., 0], labels).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return model, encoder, Int8Table.quantize(embedding.weight.detach().numpy())


@pytest.mark.parametrize("seed", range(3))
def test_trained_weights_stay_within_the_parity_limit(seed):
    model, encoder, table = train_model(seed)
    runner = PlanRunner(lower_model(model), table, Target(ISA, "int16"))
    for event_count in (2, 15, 63):
        request = make_synthetic_request(encoder, event_count, 100, model.alignment)
        for indices in (request.history.rows, request.candidates):
            indices[:] = indices[:, :1] % 40
        request.user[:] = request.context[:] = request.history.actions[:] = 0
        expected = compute_torch_scores(model, table, request)
        assert np.ptp(expected) > 0.2
        assert score_request(runner, request) == pytest.approx(expected, abs=2e-3)
