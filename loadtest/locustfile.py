"""Locust users with no think time: `locust -f locustfile.py`, or `ccformer loadtest`.

It imports nothing from ccformer, so it can be copied to a machine that has only locust.
"""

import json
import os
import random
from argparse import ArgumentParser
from functools import cache
from pathlib import Path

from locust import FastHttpUser, events, task

DEFAULT_PATHS = "/v1/rank,/v1/models/dlrm/rank"


@events.init_command_line_parser.add_listener  # type: ignore[untyped-decorator]
def add_options(parser: ArgumentParser) -> None:
    parser.set_defaults(web_host="127.0.0.1")  # Locust's own default is every interface.
    parser.add_argument(
        "--paths", default=DEFAULT_PATHS, help="Comma-separated rank and recommend routes."
    )
    parser.add_argument("--candidates", type=int, default=200, help="Per rank request.")
    parser.add_argument(
        "--ids",
        default="",
        help='A JSON file {"users": [...], "items": [...]}. Default: the demo\'s.',
    )


@cache
def read_ids(path: str) -> dict[str, list[str]]:
    if not path:
        return {"users": [f"u{n}" for n in range(1000)], "items": [f"i{n}" for n in range(1000)]}
    ids: dict[str, list[str]] = json.loads(Path(path).read_bytes())
    return ids


class RankingUser(FastHttpUser):
    host = "http://127.0.0.1:8000"

    @task
    def send_request(self) -> None:
        options = self.environment.parsed_options
        ids, api_key = read_ids(options.ids), os.environ.get("CCFORMER_API_KEY")
        path = random.choice(options.paths.split(","))
        body: dict[str, object] = {"user_id": random.choice(ids["users"])}
        if not path.endswith("/recommend"):
            candidate_count = min(options.candidates, len(ids["items"]))
            body["candidates"] = random.sample(ids["items"], candidate_count)
        self.client.post(
            path,
            json=body,
            headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
        )
