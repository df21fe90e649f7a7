"""Training the networks and exporting them to ONNX. Only the child process imports this."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from freshfeed.config.learning import Networks
from freshfeed.live.hashing import Records
from freshfeed.training.torch_networks import Net

BATCH = 512  # or fewer, so that an epoch has a check
CHECK_STEPS, PATIENCE = 50, 4  # it stops after this many checks in a row without a new lowest loss
AVERAGING = 0.02  # what a step's parameters count in the average, which is what is checked and kept
MAX_LATER = 20_000


class Rows(NamedTuple):
    rows: Tensor  # [sample, field]
    offsets: Tensor  # [sample, goal], as the rest
    labels: Tensor
    weights: Tensor

    def take(self, which: Tensor | slice) -> "Rows":
        return Rows._make(each[which] for each in self)


def fit_all(options: Mapping[str, Any], arrays: Mapping[str, Records]) -> dict[str, Records]:
    """Each network's ONNX bytes."""
    torch.set_num_threads(1)  # with more, sums have another order on another machine
    return {name: exported(*fitted(name, options, arrays)) for name in options["first_fields"]}


def fitted(name: str, options: Mapping[str, Any], arrays: Mapping[str, Records]) -> tuple[Net, int]:
    """And how many fields it reads. The latest tenth of the samples says when to stop."""
    torch.manual_seed(0)
    config, first = Networks(**options["config"]), options["first_fields"][name]
    given = arrays["rows"][:, first:], arrays[f"offsets_{name}"], arrays["labels"], arrays["weights"]
    samples = Rows._make(map(torch.from_numpy, given))
    cut = len(samples.rows) - min(len(samples.rows) // 10 + 1, MAX_LATER)
    earlier, later = samples.take(slice(cut)), samples.take(slice(cut, None))
    values, crossed = options["values"][first:], [at - first for at in options["crossed"]]
    net = Net(name, options["rows"], values, crossed, samples.labels.shape[1], config)
    best, lowest, misses = copy.deepcopy(net), _loss(net, later).item(), 0
    for average in _averages(net, earlier, config):
        with torch.no_grad():
            loss = _loss(average, later).item()
        if loss < lowest:
            best, lowest, misses = copy.deepcopy(average), loss, 0
        elif (misses := misses + 1) == PATIENCE:
            break
    _set_level(best, samples)
    return best, samples.rows.shape[1]


def exported(net: Net, fields: int) -> Records:
    example, shapes = torch.zeros((2, fields), dtype=torch.uint16), [{0: torch.export.Dim("samples")}]
    program = torch.onnx.export(net.eval(), (example,), input_names=["rows"], dynamic_shapes=shapes, verbose=False)
    assert program
    for node in program.model.graph:
        node.metadata_props.clear()  # stack traces, with this machine's paths
    return np.frombuffer(program.model_proto.SerializeToString(), np.uint8)


def _averages(net: Net, samples: Rows, config: Networks) -> Iterator[Net]:
    average = copy.deepcopy(net)
    optimizer = torch.optim.AdamW(net.parameters(), config.learning_rate, weight_decay=config.decay, fused=True)
    for step, batch in enumerate(_batches(samples, config.epochs), 1):
        optimizer.zero_grad()
        torch.autograd.backward(_loss(net, batch))
        optimizer.step()
        net.forget_unknown()
        with torch.no_grad():
            for mean, latest in zip(average.parameters(), net.parameters(), strict=True):
                mean.lerp_(latest, max(AVERAGING, 1 / step))
        if step % CHECK_STEPS == 0:
            yield average


def _batches(samples: Rows, epochs: int) -> Iterator[Rows]:
    count = len(samples.rows)
    for _ in range(epochs):
        yield from map(samples.take, torch.split(torch.randperm(count), min(BATCH, max(count // CHECK_STEPS, 1))))


@torch.no_grad()
def _set_level(net: Net, samples: Rows) -> None:
    """Newton's steps on the bias, until the mean prediction is the rate. Weight decay and an early stop move it."""
    margins = torch.cat([net(rows) for rows in torch.split(samples.rows, BATCH)]) + samples.offsets - net.bias
    for _ in range(10):
        chances = (margins + net.bias).sigmoid()
        slope, curve = samples.labels - chances, chances * (1 - chances)
        net.bias.add_(((samples.weights * slope).sum(0) / (samples.weights * curve).sum(0)).clamp(-1, 1))


def _loss(net: Net, samples: Rows) -> Tensor:
    return binary_cross_entropy_with_logits(net(samples.rows) + samples.offsets, samples.labels, samples.weights)
