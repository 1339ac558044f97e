"""Connect to Ray, or start one that keeps to this machine."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from unittest import mock

from nextoken.errors import NextokenError

LOCAL = "local"


@contextmanager
def connected(address: str = LOCAL, serving: bool = False) -> Iterator[None]:
    """Ray, for the length of a block. Enter it before anything else imports ray, which reads its settings once."""
    if address == LOCAL:
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # on every system, 0 means: listen on loopback
    ray = _import_ray()
    try:
        if address == LOCAL:
            # With the dashboard off, this process only gathers usage statistics. It asks the cloud providers'
            # metadata services about the machine even when reporting is off, and no setting leaves it out.
            with mock.patch("ray._private.node.Node.start_api_server"):
                hook = {"worker_process_setup_hook": f"{__name__}.keep_replicas_local"} if serving else None
                ray.init(LOCAL, include_dashboard=False, logging_level=logging.ERROR, runtime_env=hook)
        else:
            ray.init(address, logging_level=logging.ERROR)
    except (ConnectionError, ValueError) as error:
        raise NextokenError(f"Cannot use Ray at {address}: {error} Check the address, or give --ray alone.") from None
    try:
        yield
    finally:
        ray.shutdown()


def keep_replicas_local() -> None:
    """Runs in each worker. A Serve replica opens a gRPC port on every interface, and has no setting for that."""
    from ray._common import tls_utils

    listen: Callable[..., int] = tls_utils.add_port_to_grpc_server
    tls_utils.add_port_to_grpc_server = lambda server, address: listen(server, address.replace("[::]", "127.0.0.1"))


def _import_ray() -> ModuleType:
    try:
        import ray.data
    except ImportError:
        raise NextokenError("This needs Ray. In the checkout, run: pip install '.[ray]'") from None
    return ray
