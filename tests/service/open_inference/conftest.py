import re

import pytest

from support.server import wait_until


@pytest.fixture(scope="session")
def inference_server(serve, new_home):
    """Its `client` sends the rank key. It has `grpc_address`, `rank_key` and `write_key`."""
    options = "--grpc-port", 0, "--rank-key", "rank-key", "--write-key", "write-key"
    with serve(new_home(), *options) as server:
        match = wait_until(lambda: re.search(r"gRPC is serving on ([\d.:]+)", server.read_log()))
        server.grpc_address, server.rank_key, server.write_key = match[1], "rank-key", "write-key"
        server.client.headers["authorization"] = "Bearer rank-key"
        event = {"user_id": "u1", "item_id": "i5", "timestamp": 1_700_000_000, "actions": ["like"]}
        headers = {"authorization": "Bearer write-key"}
        server.client.post(
            "/v1/events", json={"events": [event]}, headers=headers
        ).raise_for_status()
        yield server
