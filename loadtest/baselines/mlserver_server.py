"""The baseline on MLServer, in one process and on a route of its own: its fastest configuration."""

import asyncio
import sys

import mlserver
import uvloop
from fastapi import Request, Response
from fastapi.responses import JSONResponse
from mlserver.handlers import custom_handler

from ccformer.loadtest.baselines.model import HOST, BaselineModel


class Rank(mlserver.MLModel):  # type: ignore[misc]
    async def load(self) -> bool:
        self.model = BaselineModel.from_environment()
        return True

    @custom_handler(rest_path="/rank")  # type: ignore[untyped-decorator]
    async def rank(self, request: Request) -> Response:
        return JSONResponse({"scores": self.model.rank((await request.json())["inputs"]).tolist()})


async def serve(port: int) -> None:
    settings = mlserver.Settings(
        host=HOST,
        http_port=port,
        grpc_port=0,
        debug=False,
        parallel_workers=0,
        metrics_endpoint=None,
        gzip_enabled=False,
    )
    model = mlserver.ModelSettings(name="rank", implementation=Rank)
    await mlserver.MLServer(settings).start([model])


if __name__ == "__main__":
    asyncio.set_event_loop_policy(uvloop.EventLoopPolicy())
    asyncio.run(serve(int(sys.argv[1])))
