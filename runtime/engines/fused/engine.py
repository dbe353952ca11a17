"""The fused engine."""

import copy
from collections.abc import Sequence
from typing import Self

from ccformer.features.arrays import Floats
from ccformer.features.encoder import EncodedHistory, EncodedRequest
from ccformer.runtime.artifacts.repository import Version
from ccformer.runtime.engines.base import Engine, EngineConfig, EngineUnavailableError
from ccformer.runtime.engines.fused.instruction_sets import list_host_instruction_sets
from ccformer.runtime.engines.fused.kernels.base import Target
from ccformer.runtime.engines.fused.runner import FusedState, PlanRunner
from ccformer.runtime.engines.plan_loading import load_plan


def get_host_target(precision: str) -> Target:
    if not (instruction_sets := list_host_instruction_sets()):
        raise EngineUnavailableError("this CPU has no AVX2")
    return Target(instruction_sets[0], precision)


class FusedEngine(Engine[FusedState]):
    is_batch_invariant = True

    def __init__(self, version: Version, config: EngineConfig) -> None:
        super().__init__(version, config)
        self._runner = PlanRunner(
            load_plan(version), version.table, get_host_target(config.precision)
        )

    @classmethod
    def is_preferred(cls, config: EngineConfig) -> bool:
        """Without VNNI, int8 is only emulated: as slow as int16, and less precise."""
        has_vnni = any(isa.has_int8_dot for isa in list_host_instruction_sets())
        return config.precision != "int8" or has_vnni

    def clone(self) -> Self:
        engine = copy.copy(self)
        engine._runner = self._runner.clone()
        return engine

    def get_padded_length(self, event_count: int) -> int:
        return event_count + 1

    def encode_histories(
        self, histories: Sequence[EncodedHistory], previous: Sequence[FusedState | None]
    ) -> list[FusedState]:
        return [*map(self._runner.encode_history, histories, previous)]

    def score_candidates(
        self, states: Sequence[FusedState], requests: Sequence[EncodedRequest]
    ) -> list[Floats]:
        return [*map(self._runner.score_candidates, states, requests)]
