"""Loads the plan for the engines that execute one."""

from ccformer.runtime.artifacts.repository import Version
from ccformer.runtime.engines.base import EngineUnavailableError
from ccformer.runtime.plan.graph import PLAN_FILE, Plan


def load_plan(version: Version) -> Plan:
    """Raise EngineUnavailableError unless the version has a plan that fits its other files."""
    if not (version.directory / PLAN_FILE).exists():
        raise EngineUnavailableError(
            "the version has no plan: `ccformer export` writes one for CCFormer and the DLRMs"
        )
    try:
        plan = Plan.load(version.directory)
        plan.validate(version.table)
    except ValueError as error:
        raise EngineUnavailableError(f"the version's plan is invalid: {error}") from error
    return plan
