"""The server's socket, processes and log."""

import gc
import logging
import os
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from tempfile import TemporaryDirectory

from fastapi import FastAPI
from threadpoolctl import threadpool_limits
from uvicorn import Config, Server
from uvicorn.supervisors import Multiprocess

from driprec.errors import ParameterError
from driprec.runtime.jit import warm_up_kernels
from driprec.server.app import create_app
from driprec.server.batching import THREAD_PREFIX
from driprec.server.metrics import SHARED_DIRECTORY_VARIABLE
from driprec.server.reloader import ModelReloader, logger
from driprec.server.settings import ServerSettings

_LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {"timed": {"format": "%(asctime)s %(levelname)s %(message)s"}},
    "handlers": {"stderr": {"class": "logging.StreamHandler", "formatter": "timed"}},
    "loggers": {
        "driprec": {"handlers": ["stderr"], "level": "INFO"},
        "uvicorn": {"handlers": ["stderr"], "level": "WARNING"},
    },
}


class _Supervisor(Multiprocess):
    """Tracks the served files too, so that each worker that it spawns starts with the last accepted ones."""

    reloader: ModelReloader

    def keep_subprocess_alive(self) -> None:
        self.reloader.poll_files()
        super().keep_subprocess_alive()


def run(settings: ServerSettings, on_listening: Callable[[str], None] = lambda url: None) -> None:
    reloader = ModelReloader(settings)
    warm_up_kernels()  # before the port opens; workers then load them from the cache
    config = Config(
        partial(_create_worker_app, settings, reloader),
        factory=True,
        workers=settings.workers,
        log_config=_LOGGING,
        access_log=False,  # a client may put an id in a URL
        ws="none",
        proxy_headers=False,
        server_header=False,
        limit_concurrency=1024,
        timeout_graceful_shutdown=30,
        timeout_worker_healthcheck=60,  # a worker verifies the model before it can respond
    )
    with _open_listener(settings) as listener, suppress(KeyboardInterrupt):
        # Uvicorn re-raises the signal after the last response, which is a clean shutdown.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        url = f"http://{settings.url_host}:{listener.getsockname()[1]}"
        logger.info(f"Listening on {url}")
        on_listening(url)
        if settings.workers == 1:
            Server(config).run([listener])
        else:
            with TemporaryDirectory(prefix="drip-metrics-") as directory:
                os.environ[SHARED_DIRECTORY_VARIABLE] = directory
                logger.disabled = True  # the workers log each reload
                supervisor = _Supervisor(config, [listener])
                supervisor.reloader = reloader
                supervisor.run()


def _open_listener(settings: ServerSettings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        return socket.create_server((settings.host, settings.port), family=family)
    except OSError as error:
        raise ParameterError(
            f"Cannot listen: {error.strerror}. Choose another `host` or `port`.", "port", settings.port
        ) from error


def _create_worker_app(settings: ServerSettings, reloader: ModelReloader) -> FastAPI:
    # The products are small, and idle threads would spin on the event loop's core.
    os.environ["OMP_NUM_THREADS"] = "1"
    threadpool_limits(1, "blas")
    warm_up_kernels()
    # The library's warnings about a request quote it.
    logging.getLogger("driprec").addFilter(lambda record: not str(record.threadName).startswith(THREAD_PREFIX))
    gc.freeze()  # a full collection would otherwise traverse every imported module while requests wait
    gc.set_threshold(20_000)  # above what the requests of one group allocate
    return create_app(settings, reloader)
