"""On every engine: scores match PyTorch's, and depend on neither neighbors nor cached state."""

import functools
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from ccformer.common.errors import UserError
from ccformer.export.exporter import export_version
from ccformer.export.parity import select_inherited_results
from ccformer.export.reference import compute_torch_scores, make_synthetic_request
from ccformer.features.encoder import EncodedHistory
from ccformer.runtime.artifacts.manifest import Manifest, ParityResult
from ccformer.runtime.artifacts.reference import Reference, get_tolerance
from ccformer.runtime.artifacts.repository import VersionRepository
from ccformer.runtime.buckets import LengthBuckets
from ccformer.runtime.engines import EngineOptions, get_engine_class, list_engine_configs
from ccformer.runtime.engines.base import EngineConfig
from ccformer.runtime.engines.fused.instruction_sets import list_host_instruction_sets
from ccformer.runtime.engines.openvino.engine import has_bf16
from ccformer.runtime.executor import Executor
from support.versions import make_parity_sample, make_random_parts

LENGTH = 64
CONFIGS = [
    config for d in ("cpu", "cuda") for config in list_engine_configs(EngineOptions(device=d))
]

needs_avx2 = pytest.mark.skipif(not list_host_instruction_sets(), reason="needs a CPU with AVX2")


@pytest.fixture(scope="module")
def export_model(tmp_path_factory):
    repository = VersionRepository(tmp_path_factory.mktemp("home"))

    @functools.cache
    def export(name="ccformer", tasks=("click", "like"), **options):
        model, encoder, table = make_random_parts(
            name, tasks, width=64, has_counters=True, **options
        )
        if name == "ccformer":  # Spreads the scores like a trained model's, so that errors show.
            model.heads.w_out.data *= 12
        sample = make_parity_sample(model, encoder, table, 40)
        metadata = {"tasks": tasks, "trained_through": 0, "report": {}, "held_out": sample}
        manifest = export_version(repository, name, model, encoder, table, **metadata)
        return model, repository.open(name, manifest.version)

    return export


@pytest.fixture(scope="module", params=CONFIGS, ids=str)
def engine(request, export_model):
    """Only missing hardware is a reason to skip."""
    config = request.param
    if config.device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if config.engine == "openvino" and config.precision != "fp32" and not has_bf16():
        pytest.skip("needs a CPU with bf16")
    if config.engine == "fused" and config.device == "cpu" and not list_host_instruction_sets():
        pytest.skip("needs a CPU with AVX2")
    return get_engine_class(config)(export_model()[1], config)


def get_invariance_tolerance(engine):
    return 1e-5 if engine.config.precision == "fp32" else 2e-3


def truncate_history(history, length):
    return EncodedHistory(*(array[:length].copy() for array in history))


def update_manifest(version, **fields):
    return replace(version, manifest=version.manifest.model_copy(update=fields))


@pytest.mark.parametrize("event_count", [0, 1, 7, 8, 9, LENGTH // 2, LENGTH - 1])
def test_scores_match_pytorch_and_ignore_other_candidates(engine, export_model, event_count):
    model, version = export_model()
    request = make_synthetic_request(version.encoder, event_count, 21, LENGTH, seed=1)
    scores = engine.score_request(request)
    expected = compute_torch_scores(model, version.table, request)
    assert np.ptp(expected) > 0.1
    # Whether int8 is accurate enough depends on the weights, so export decides for each version.
    if engine.config.precision != "int8" or version.manifest.parity[str(engine.config)].passed:
        assert scores == pytest.approx(expected, abs=get_tolerance(engine.config.precision))
    for indices in (np.array([4]), np.arange(21)[::-1], np.arange(300) % 21):
        actual = engine.score_request(request.select_candidates(indices))
        assert actual == pytest.approx(scores[indices], abs=get_invariance_tolerance(engine))


def test_scores_ignore_other_requests_of_the_batch(engine):
    sizes = (0, 3), (LENGTH - 1, 40), (9, 1), (30, 200)
    requests = [make_synthetic_request(engine.version.encoder, *size, LENGTH) for size in sizes]
    lengths = [engine.get_padded_length(event_count) for event_count, _ in sizes]
    histories = [r.history.resize(length) for r, length in zip(requests, lengths, strict=True)]
    states = engine.encode_histories(histories, [None] * len(histories))
    for request, actual in zip(requests, engine.score_candidates(states, requests), strict=True):
        expected = engine.score_request(request)
        assert actual == pytest.approx(expected, abs=get_invariance_tolerance(engine))


@settings(max_examples=25)
@given(st.lists(st.tuples(*[st.integers(0, LENGTH - 1)] * 2, st.integers(0, 2)), max_size=6))
@example([(14, 1, 0), (15, 1, 0), (16, 1, 0), (15, 1, 0), (63, 1, 0), (63, 48, 2), (0, 1, 0)])
def test_reused_state_scores_like_a_new_one(engine, steps):
    """Each step grows or shrinks the history, and edits one input at one position."""
    request, state = make_synthetic_request(engine.version.encoder, LENGTH - 1, 5, LENGTH), None
    for event_count, position, field in steps:
        if position > 1:
            request.history[field][position] = request.history[field][position - 1]
        history = truncate_history(request.history, event_count + 1)
        history = history.resize(engine.get_padded_length(event_count))
        (state,) = engine.encode_histories([history], [state])
        (actual,) = engine.score_candidates([state], [request])
        expected = engine.score_request(request._replace(history=history))
        assert actual == pytest.approx(expected, abs=get_invariance_tolerance(engine))


def test_state_survives_later_calls_and_works_on_a_clone(engine):
    counts = LENGTH - 1, LENGTH - 2, 40
    request, *others = (
        make_synthetic_request(engine.version.encoder, n, 5, LENGTH) for n in counts
    )
    states = engine.encode_histories([request.history], [None])
    (expected,) = engine.score_candidates(states, [request])
    for other in others:
        engine.score_request(other)
    for scorer in (engine, engine.clone()):
        assert (scorer.score_candidates(states, [request])[0] == expected).all()


def test_graph_engine_encodes_only_the_last_block_for_a_new_event(export_model, monkeypatch):
    config = EngineConfig("onnxruntime", "fp32", "cpu")
    engine = get_engine_class(config)(export_model()[1], config)
    history = make_synthetic_request(engine.version.encoder, 60, 1, LENGTH).history
    states = engine.encode_histories([truncate_history(history, 60).resize(LENGTH)], [None])
    run_graph, lengths = engine.run_graph, []
    monkeypatch.setattr(
        engine,
        "run_graph",
        lambda g, inputs: lengths.append(len(inputs["mask"])) or run_graph(g, inputs),
    )
    engine.encode_histories([history], engine.encode_histories([history], states))
    assert lengths == [16]


@given(st.integers(1, 40), st.data())
def test_chunks_cover_their_span_with_bucket_lengths(block_count, data):
    buckets = LengthBuckets(8, 8 * block_count)
    end = 8 * data.draw(st.integers(1, block_count))
    start, padded_length = 8 * data.draw(st.integers(0, end // 8)), buckets.select_bucket(end)
    covered = start
    for chunk in buckets.split_span(start, end, padded_length):
        assert 0 <= chunk.start <= covered < chunk.stop <= padded_length
        assert chunk.stop - chunk.start in buckets.lengths
        covered = chunk.stop
    assert covered >= end


@pytest.mark.parametrize("precision", ["fp32", "auto"])
@pytest.mark.parametrize(
    "options",
    [{"name": "dlrm"}, {"tasks": ("click",), "mixing": "attention", "kernel": 5}],
    ids=["dlrm", "one task, not extendable"],
)
def test_other_models_score_any_candidate_count(export_model, options, precision):
    model, version = export_model(**options)
    executor = Executor(version, EngineOptions(precision=precision))
    request = make_synthetic_request(version.encoder, 20, 2100, 32)
    (scores,) = executor.score_candidates(
        executor.encode_histories([request.history], [None]), [request]
    )
    expected = compute_torch_scores(model, version.table, request)
    assert scores == pytest.approx(expected, abs=get_tolerance(executor.precision))


@needs_avx2
def test_default_is_the_fused_engine_in_an_integer_precision(export_model):
    executor = Executor(export_model()[1], EngineOptions())
    assert executor.engine == "fused"
    assert executor.precision in ("int8", "int16")


def test_model_without_a_plan_runs_on_the_next_engine(export_model):
    assert Executor(export_model("deepfm")[1], EngineOptions()).engine == "openvino"


@needs_avx2
def test_lower_precision_is_not_a_default_unless_export_checked_real_rows(export_model):
    unverified = {"fused int16 cpu": ParityResult(error=0)}
    version = update_manifest(export_model()[1], parity=unverified)
    assert Executor(version, EngineOptions()).precision == "fp32"
    assert Executor(version, EngineOptions(precision="int16")).engine == "fused"


@pytest.mark.parametrize(
    "fields",
    [
        {"parity": {"fused int16 cpu": ParityResult(error=1, real_row_count=9, passed=False)}},
        {"refused_precisions": ["int16"]},
    ],
)
def test_precision_that_failed_at_export_is_rejected(export_model, fields):
    with pytest.raises(UserError, match="failed the parity check at export"):
        Executor(update_manifest(export_model()[1], **fields), EngineOptions(precision="int16"))


@pytest.mark.parametrize("passed", [False, True])
def test_reexport_inherits_only_a_failure_of_fused_int8(passed):
    result = ParityResult(error=0, real_row_count=9, passed=passed)
    parity = {"fused int8 cpu": result, "fused int16 cpu": result}
    expected = {"fused int16 cpu": result} if passed else parity
    assert select_inherited_results(Manifest.model_construct(parity=parity)) == expected


@needs_avx2
def test_engine_that_fails_the_check_at_load_is_skipped(export_model, monkeypatch):
    version = export_model()[1]
    monkeypatch.setattr("ccformer.runtime.executor.get_tolerance", lambda precision: 5e-6)
    assert Executor(version, EngineOptions()).precision == "fp32"
    reference = Reference.load(version.directory)
    monkeypatch.setattr(
        Reference, "load", lambda _: reference._replace(scores=reference.scores + 0.1)
    )
    with pytest.raises(UserError, match=r"max_abs_error=1\.0e-01"):
        Executor(version, EngineOptions(engine="onnxruntime"))


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_cuda_never_falls_back_to_the_cpu(export_model):
    with pytest.raises(UserError, match="CUDA"):
        Executor(export_model()[1], EngineOptions(device="cuda"))
