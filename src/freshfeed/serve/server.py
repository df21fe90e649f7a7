"""The main process of `serve`: it listens, runs the loader, and keeps the workers alive."""

import logging
import os
import signal
import socket
import threading
from collections.abc import Callable
from functools import partial
from multiprocessing import resource_tracker

import uvicorn
from starlette.types import ASGIApp
from uvicorn.supervisors import Multiprocess

from freshfeed.config import Settings
from freshfeed.errors import FreshfeedError, Say
from freshfeed.feed.plans import Plans
from freshfeed.models.extra import TO_SERVE, require
from freshfeed.serve.admin_key import admin_key, announce_console, key_file, url_of
from freshfeed.serve.guard import is_loopback
from freshfeed.serve.lake_reader import LakeReader
from freshfeed.serve.loader import Loader
from freshfeed.serve.metrics import FOLDER_VARIABLE
from freshfeed.serve.traffic import Traffic
from freshfeed.serve.warm_up import warm_up
from freshfeed.serve.wiring import Wiring
from freshfeed.services.kafka_server import open_log
from freshfeed.services.redis_server import open_store
from freshfeed.services.running import running_folder

DRAIN_SECONDS = 20
MAX_CONNECTIONS = 1500  # per worker; beyond them it answers 503 at once
_LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {"plain": {"format": "%(asctime)s %(levelname)s %(message)s"}},
    "handlers": {"stderr": {"class": "logging.StreamHandler", "formatter": "plain"}},
    "root": {"handlers": ["stderr"], "level": logging.WARNING},
}


def serve(settings: Settings, create_app: Callable[[Wiring], ASGIApp], say: Say) -> None:
    """Until SIGTERM or SIGINT, after which open requests are finished. Each worker calls `create_app`."""
    config = settings.serve
    _check(settings)
    with _listen(config.host, config.port) as listener, running_folder(settings.home, "serve") as folder:
        say("Starting. The first time, this fetches Kafka and compiles the kernels, which takes a while.")
        store, log = open_store(settings), open_log(settings)
        loader = Loader(settings, folder, log, store)
        os.environ[FOLDER_VARIABLE] = str(folder)
        wiring = Wiring(settings, folder, log, store.url, admin_key(settings), os.getpid())
        if not config.admin_key:
            say(f"The key for admin calls is in {key_file(settings)}")
        supervisor = Multiprocess(_uvicorn_config(partial(create_app, wiring), config.workers), [listener])
        address = url_of(*listener.getsockname()[:2])
        failed = threading.Event()

        def announce() -> None:
            while len(list(folder.glob("ready-*"))) < config.workers:
                if loader.stopping.wait(0.02):
                    return
            announce_console(settings, address)
            say(f"Ready at {address}")

        def fail() -> None:
            failed.set()
            supervisor.should_exit.set()

        threading.Thread(target=announce, daemon=True).start()
        threading.Thread(target=Traffic(folder).run, args=[loader.stopping], daemon=True).start()
        loading = threading.Thread(target=loader.run, args=[warm_up, fail], daemon=True)
        loading.start()
        # Ctrl-C reaches the whole process group, and would kill workers that are still importing. They inherit this
        # thread's mask, and are stopped by the supervisor; the loader's thread takes the signal for it.
        resource_tracker.ensure_running()  # which clears the mask when it starts
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            supervisor.run()
        finally:
            loader.stopping.set()
            loading.join(5)
    if failed.is_set():
        raise FreshfeedError("The server stopped, since its loader failed.")


def _check(settings: Settings) -> None:
    config = settings.serve
    if not is_loopback(config.host) and not config.api_key:
        raise FreshfeedError(
            f"Others can reach {config.host or 'every address'}, so it needs an API key. Set FRESHFEED_SERVE__API_KEY."
        )
    if config.api_key and config.api_key == config.admin_key:
        raise FreshfeedError("serve.admin_key must differ from serve.api_key.")
    if Plans(settings).networks:
        require(TO_SERVE, "A network as feed.scorer")
    LakeReader(settings).check_is_servable()


def _listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=2048
        )
    except OSError as error:
        raise FreshfeedError(
            f"Cannot listen on {host} port {port}: {error.strerror}. Give another --host or --port."
        ) from None


def _uvicorn_config(create_app: Callable[[], ASGIApp], workers: int) -> uvicorn.Config:
    return uvicorn.Config(
        create_app,
        factory=True,
        workers=workers,
        log_config=_LOGGING,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        ws="none",
        lifespan="on",
        limit_concurrency=MAX_CONNECTIONS,
        timeout_keep_alive=75,  # longer than the usual load balancer's 60 s, so that it is the one to close
        timeout_graceful_shutdown=DRAIN_SECONDS,
        timeout_worker_healthcheck=10,
    )
