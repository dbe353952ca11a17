"""The baseline on BentoML, which `bentoml serve` runs."""

from typing import Any

import bentoml

from ccformer.loadtest.baselines.model import BaselineModel


@bentoml.service(workers=1, metrics={"enabled": False}, logging={"access": {"enabled": False}})
class Rank:
    def __init__(self) -> None:
        self.model = BaselineModel.from_environment()

    @bentoml.api(route="/rank")  # type: ignore[untyped-decorator]
    async def rank(self, inputs: dict[str, Any]) -> dict[str, Any]:
        return {"scores": self.model.rank(inputs).tolist()}
