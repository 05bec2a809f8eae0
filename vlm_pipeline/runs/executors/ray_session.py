"""Joins a Ray cluster, or starts one that stays on this machine."""

import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

from vlm_pipeline.errors import VlmError

# Without the second, Ray swaps 127.0.0.1 for the address that routes to 8.8.8.8. It works on Linux too.
LOOPBACK_ENVIRONMENT = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


@contextmanager
def on_loopback() -> Iterator[None]:
    """Enter it before Ray is first imported, and start a head node inside it."""
    os.environ.update(LOOPBACK_ENVIRONMENT)
    # With the dashboard and usage statistics both off, Ray still starts the dashboard's process, which asks
    # three clouds' metadata services where it is. No setting prevents that.
    with patch("ray._private.services.start_api_server", return_value=("", None)):
        yield


@contextmanager
def ray_session(address: str | None) -> Iterator[None]:
    try:
        _connect(address)
    except (OSError, RuntimeError, ValueError) as error:
        action = f"join the Ray cluster at {address}" if address else "start Ray"
        raise VlmError(f"Cannot {action}: {error} Check the cluster, or use [[runner=local]].") from error
    import ray.data

    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = context.print_on_execution_start = False
    logging.getLogger("ray.data").handlers = [logging.NullHandler()]  # the runner reports failures itself
    # Nothing replaces `max_restarts` yet; the `ray` extra stops short of the release that drops it.
    warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")
    try:
        yield
    finally:
        ray.shutdown()


def _connect(address: str | None) -> None:
    if address:
        import ray

        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
        return
    with on_loopback():
        import ray

        ray.init(
            "local",
            include_dashboard=False,
            _node_ip_address="127.0.0.1",
            logging_level=logging.ERROR,
            log_to_driver=False,
        )
