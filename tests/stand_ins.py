"""Small processes for `serve`, `stream`, `nightly` and `train`, and an `up` that runs them on the real servers."""

import http.server
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

COMMAND = [sys.executable, __file__]


class Ready(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()


def leave_a_descendant():
    """As Spark's Python daemon, it leaves the process group, and does not end with its parent."""
    return subprocess.Popen(["sleep", "600"], process_group=0)


def stream(settings):
    import redis

    from freshfeed.errors import FreshfeedError
    from freshfeed.services.kafka_server import open_log
    from freshfeed.services.redis_server import open_store
    from freshfeed.state.progress import Progress, encoded, progress_key

    store, log = open_store(settings), open_log(settings)
    log.ensure_topics(10)
    done = log.ends(10)

    def end(*_):
        store.client.ping()
        log.check(2)
        print("The servers outlasted the stream.")
        sys.exit()

    signal.signal(signal.SIGTERM, end)
    leave_a_descendant()
    while True:
        try:
            store.client.set(progress_key(store.prefix), encoded(Progress("", "", 1, done=done, time=time.time())))
        except (redis.RedisError, FreshfeedError) as error:
            print(error)
        time.sleep(0.05)


def main(name, *options):
    if name == "serve":
        http.server.HTTPServer(("127.0.0.1", int(options[1])), Ready).serve_forever()
    elif name == "stream":
        from freshfeed.config import load_settings

        stream(load_settings())
    elif name == "up":
        from freshfeed.config import load_settings
        from freshfeed.supervision.up import run

        run(load_settings(), COMMAND, 0, print)
    else:  # the folder whose file `error` says how `nightly` or `train` ends
        time.sleep(0.05)
        with Path(name, "runs").open("a") as runs:
            print(*options, os.nice(0), file=runs)
        sys.exit(Path(name, "error").read_text() or 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
