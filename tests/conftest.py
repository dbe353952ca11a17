import importlib
import os

from hypothesis import HealthCheck, settings

# Test processes share the cores, so torch must not spread over all of them in each.
os.environ["OMP_NUM_THREADS"] = "1"

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")


def pytest_sessionstart():
    """Fill Numba's cache once, before any server process has to start within a timeout."""
    importlib.import_module("ccformer.features.encoder")
