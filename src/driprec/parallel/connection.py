"""Connects to a running Ray cluster. driprec never starts one, because Ray then contacts external addresses."""

import logging
import os
import re
import socket

from driprec.errors import ClusterError, ParameterError, import_extra
from driprec.parallel.executor import LOCAL_EXECUTOR, Executor

_CONNECT_TIMEOUT_SECONDS = 10
_HINT = "Run this on a node of a running cluster, with `ray` set to auto or the head's address, such as 10.0.0.1:6379."


def create_executor(address: str | None) -> Executor:
    """A process has one connection to Ray, which lasts until it exits or calls ray.shutdown()."""
    if address is None:
        return LOCAL_EXECUTOR
    if address == "auto":
        address = os.environ.get("RAY_ADDRESS") or address
    match = re.fullmatch(r"\[?([\w.:-]+?)\]?:(\d{1,5})", str(address))
    if address != "auto" and not match:  # "local" would start a cluster, and Ray Data does not support ray://
        raise ParameterError(f"`ray` {address!r} is not HOST:PORT. {_HINT}", "ray", address)
    ray = import_extra("ray", "ray")
    from driprec.parallel.ray_executor import RayExecutor

    if not ray.is_initialized():
        try:
            if match:  # Ray would retry for many minutes
                socket.create_connection((match[1], int(match[2])), _CONNECT_TIMEOUT_SECONDS).close()
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
        except (OSError, OverflowError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise ClusterError(f"Cannot join Ray at {address}: {cause}. {_HINT}", "ray", address) from error
    return RayExecutor()
