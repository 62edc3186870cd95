"""Ray for tests and benchmarks: it listens on loopback only, and contacts no other host.

Ray has no public setting for all of that, so private names are patched. If a release lacks one, the patch raises and
nothing is started.
"""

import contextlib
import os
from unittest import mock

# Despite its name, the first is how Ray is told not to look for a public address, on Linux too.
ENVIRONMENT = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
# For a TPU that it finds, Ray would ask the cloud's metadata service.
NODE = {"num_gpus": 0, "resources": {"TPU": 0}, "include_dashboard": False}


@contextlib.contextmanager
def on_loopback():
    """Start nodes in here, with the options in `NODE`."""
    with (
        mock.patch.dict(os.environ, ENVIRONMENT),
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),  # in case Ray was imported earlier
        # Without a dashboard, the API server only gathers usage figures. It probes the clouds' metadata addresses
        # even when those are turned off.
        mock.patch("ray._private.node.Node.start_api_server"),
    ):
        yield


@contextlib.contextmanager
def local_ray(cores):
    """Ray, joined to a new cluster of one node."""
    with on_loopback():
        import ray

        priority = {"worker_niceness": 0}  # as the local engine has; by default any other process comes first
        ray.init("local", num_cpus=cores, _system_config=priority, logging_level="error", log_to_driver=False, **NODE)
    try:
        yield ray
    finally:
        ray.shutdown()
