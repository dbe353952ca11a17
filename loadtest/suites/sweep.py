"""`ccformer bench sweep`: what small and large requests cost, through HTTP with the cache off."""

from dataclasses import replace
from itertools import islice, repeat

from ccformer.loadtest.harness import requests
from ccformer.loadtest.harness.preparation import prepare_workspace
from ccformer.loadtest.harness.report import Report, Row
from ccformer.loadtest.harness.requests import Body
from ccformer.loadtest.harness.servers import measure_sequential_cost
from ccformer.loadtest.harness.workspace import Workspace

CANDIDATES = (1, 10, 50, 200, 1_000, 2_048, 10_000)
HISTORIES = (0, 1, 10, 100, 300, 1_000, 4_096)
BATCHES = (1, 10, 100, 1_000, 10_000)

_BODIES = 100


def run_suite(workspace: Workspace, report: Report, seconds: float) -> None:
    prepare_workspace(workspace)
    workload, server = workspace.workload, workspace.start_server(["ccformer"], "--cache-mb", "0")
    seconds /= 4

    def measure_ranking(bodies: list[Body]) -> Row:
        return measure_sequential_cost(server, requests.cycle_posts("/v1/rank", bodies), seconds)

    rows: list[Row] = []
    for count in (count for count in CANDIDATES if count <= workload.items):
        bodies = requests.make_rank_bodies(replace(workload, candidates=count), _BODIES)
        rows.append({"candidates": count, **measure_ranking(bodies)})
    report.add_table("by candidates", rows)

    rows, bodies = [], requests.make_rank_bodies(workload, _BODIES)
    for length in HISTORIES:
        user = f"with-{length}-events"
        events = list(islice(requests.generate_events(workload, repeat(user)), length))
        server.send_request("/v1/events", {"events": events})
        inline = [{k: v for k, v in event.items() if k != "user_id"} for event in events]
        for source, fields in (("stored", {"user_id": user}), ("inline", {"history": inline})):
            rows.append(
                {
                    "events": length,
                    "history": source,
                    **measure_ranking([b | fields for b in bodies]),
                }
            )
    report.add_table("by history", rows)

    rows = []
    for batch in BATCHES:
        cost = measure_sequential_cost(server, requests.generate_writes(workload, batch), seconds)
        rows.append({"events a write": batch, "events/s": 1000 * batch / cost["p50 ms"]})
        rows[-1] |= {name: cost[name] for name in ("p50 ms", "p99 ms", "CPU ms", "failed")}
    report.add_table("by write size", rows)
