"""The baseline on LitServe."""

import sys
from typing import Any

import litserve
from fastapi.responses import JSONResponse

from ccformer.loadtest.baselines.model import HOST, BaselineModel


class Rank(litserve.LitAPI):  # type: ignore[misc]
    def setup(self, device: str) -> None:
        self.model = BaselineModel.from_environment()

    def predict(self, body: dict[str, Any]) -> JSONResponse:
        # A ready response skips FastAPI's slow walk over every number.
        return JSONResponse({"scores": self.model.rank(body["inputs"]).tolist()})


if __name__ == "__main__":
    server = litserve.LitServer(Rank(api_path="/rank"), accelerator="cpu", fast_queue=True)
    server.run(HOST, int(sys.argv[1]), log_level="warning", generate_client_file=False)
