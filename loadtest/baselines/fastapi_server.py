"""The FastAPI baseline. The model runs on the event loop: on one core, a thread is slower."""

import os
import sys

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse

from ccformer.loadtest.baselines.model import HOST, PRECISION_VARIABLE, BaselineModel
from ccformer.service.server.process import tune_for_serving


def build_app(model: BaselineModel, is_tuned: bool) -> FastAPI:
    async def rank_with_json(request: Request) -> Response:
        return JSONResponse({"scores": model.rank((await request.json())["inputs"]).tolist()})

    async def rank_with_orjson(request: Request) -> Response:
        scores = model.rank(orjson.loads(await request.body())["inputs"])
        content = orjson.dumps({"scores": scores}, option=orjson.OPT_SERIALIZE_NUMPY)
        return Response(content, media_type="application/json")

    if is_tuned:
        import orjson

        tune_for_serving()
    app = FastAPI()
    app.post("/rank")(rank_with_orjson if is_tuned else rank_with_json)
    return app


if __name__ == "__main__":
    app = build_app(BaselineModel.from_environment(), is_tuned=PRECISION_VARIABLE in os.environ)
    uvicorn.run(app, host=HOST, port=int(sys.argv[1]), access_log=False)
