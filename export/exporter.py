"""Writes a trained model as a version."""

import copy
import dataclasses
import importlib.util
import shutil
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch

from ccformer.common.files import stage_directory
from ccformer.common.time_utils import get_current_time
from ccformer.export.graphs import write_graphs
from ccformer.export.parity import HeldOutSample, ParityChecker, select_inherited_results
from ccformer.export.reference import compute_torch_scores, make_synthetic_request
from ccformer.features.encoder import EncodedRequest, Encoder
from ccformer.model.base import RankingModel
from ccformer.model.lowering import LoweringError, lower_model
from ccformer.runtime.artifacts.embedding_table import Int8Table
from ccformer.runtime.artifacts.manifest import Manifest
from ccformer.runtime.artifacts.reference import Reference
from ccformer.runtime.artifacts.repository import (
    Version,
    VersionRepository,
    generate_version_id,
    write_manifest,
)
from ccformer.runtime.engines.graph_inputs import (
    RANGES_FILE,
    build_history_inputs,
    list_state_names,
)


@contextmanager
def _use_one_torch_thread() -> Iterator[None]:
    """Export runs thousands of small operators, whose threads would spin on a busy machine."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)


@_use_one_torch_thread()
def export_version(
    versions: VersionRepository,
    name: str,
    model: RankingModel,
    encoder: Encoder,
    table: Int8Table,
    *,
    tasks: Sequence[str],
    trained_through: int,
    report: dict[str, Any],
    held_out: HeldOutSample | None = None,
    earlier: Manifest | None = None,
    version_id: str | None = None,
    write_artifacts: Callable[[Version], None] | None = None,
) -> Manifest:
    """Write the graphs and tables, check them against PyTorch, and publish them atomically.

    `earlier` is a version of the same weights, whose parity results on real rows still apply.
    `write_artifacts` adds files to the staged version, while its engines are checked.
    """
    model = copy.deepcopy(model).cpu().eval()
    version_id = version_id or generate_version_id()

    def make_requests(*sizes: tuple[int, int]) -> list[EncodedRequest]:
        return [make_synthetic_request(encoder, *size, model.alignment) for size in sizes]

    max_events = encoder.spec.history.length - 1
    # A short history has few tokens to average rounding errors over, so it shows the largest.
    sizes = (0, 24), (min(2, max_events), 24), (min(9, max_events), 1), (max_events, 24)
    requests = make_requests(*sizes)
    scores = [compute_torch_scores(model, table, request) for request in requests]
    synthetic, real = Reference(requests, np.concatenate(scores)), None
    if held_out and held_out.requests:
        real = Reference(held_out.requests, held_out.reference_scores)
    with stage_directory(versions.get_directory(name, version_id)) as directory:
        table.save(directory)
        encoder.vocabulary.save(directory)
        synthetic.save(directory)
        with suppress(LoweringError):  # Such a model runs on the graph engines.
            lower_model(model).save(directory)
        examples = make_requests((model.alignment, 5), (2 * model.alignment, 5))
        manifest = Manifest(
            name=name,
            version=version_id,
            created=get_current_time(),
            model=model.config.model,
            architecture=dataclasses.asdict(model.config),
            tasks=list(tasks),
            spec=encoder.spec,
            graphs=write_graphs(directory, model, table, examples),
            trained_through=trained_through,
            report=report,
            refused_precisions=earlier.refused_precisions if earlier and not real else [],
        )
        version = Version(directory, manifest, encoder, table)
        if real:
            # Every second request is left to the parity check alone.
            _calibrate_openvino(version, [*synthetic.requests, *real.requests[::2]])
        elif earlier and RANGES_FILE in earlier.checksums:
            earlier_directory = versions.get_directory(earlier.name, earlier.version)
            shutil.copy(earlier_directory / RANGES_FILE, directory)
        inherited = select_inherited_results(earlier) if earlier else {}
        with ThreadPoolExecutor(1) as pool:
            artifacts = write_artifacts and pool.submit(write_artifacts, version)
            checker = ParityChecker(synthetic, real, held_out)
            manifest.parity = checker.check_engines(version, inherited)
            if artifacts:
                artifacts.result()
        write_manifest(directory, manifest)
    return versions.read_manifest(name, version_id)


def _calibrate_openvino(version: Version, requests: Sequence[EncodedRequest]) -> None:
    """For CCFormer, whose state tensors are keys and values in turn."""
    table, spec = version.table, version.manifest.graphs
    if spec.memory_strides and importlib.util.find_spec("openvino"):
        from ccformer.runtime.engines.openvino.engine import calibrate_int8, has_bf16

        if has_bf16():  # Without it the int8 graph can be neither checked nor run here.
            # The softmax magnifies a key's error: in INT8, keys alone double that of a score.
            keys = list_state_names(len(spec.memory_strides))[::2]
            examples = (build_history_inputs(table, request.history, spec) for request in requests)
            calibrate_int8(version.directory, examples, exempt=keys)
