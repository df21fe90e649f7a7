"""What `up` would have to wait for, done while Spark builds the lists. Its argument is the home."""

import os
import sys
from contextlib import suppress

from freshfeed.config import load_settings
from freshfeed.errors import FreshfeedError
from freshfeed.services.kafka_server import open_log


def main(home: str) -> None:
    with suppress(FreshfeedError):  # `up` tries again, and tells the cause
        open_log(load_settings(home=home))
    os.nice(10)  # only now, since the broker would inherit it
    from freshfeed.serve.warm_up import warm_up

    warm_up()


if __name__ == "__main__":
    main(sys.argv[1])
