"""Functions for `call_in_child` to run."""

import os
import signal
import time
from pathlib import Path


def scale(options, arrays):
    os.write(1, b"what a library prints")
    return {"scaled": arrays["values"] * options["factor"]}


def fail(options, arrays):
    if options["is_killed"]:
        os.kill(os.getpid(), signal.SIGKILL)
    raise ValueError("no good")


def linger(options, arrays):
    Path(options["file"]).write_text(str(os.getpid()))
    time.sleep(60)


def references(options, arrays):
    """Each network trained anew, with PyTorch's own margins for the first samples; and the FM's pairs."""
    import torch

    from freshfeed.training.torch_fit import fitted
    from freshfeed.training.torch_networks import pairs

    torch.set_num_threads(1)
    nets = {name: fitted(name, options, arrays) for name in options["first_fields"]}
    with torch.no_grad():
        found = {name: net(torch.from_numpy(arrays["rows"][:500, -fields:])) for name, (net, fields) in nets.items()}
    found["pairs"] = pairs(torch.from_numpy(arrays["factors"]))
    return {name: each.numpy() for name, each in found.items()}
