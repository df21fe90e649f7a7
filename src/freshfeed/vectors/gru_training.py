"""Training the GRU (after Hidasi et al. 2016). It runs in PyTorch's own process."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from freshfeed.live.hashing import Records

_BATCH, _NEGATIVES, _RATE = 256, 512, 0.01
_LEAST_STEPS = 50  # per epoch, so that a small log is learnt too


def train(options: Mapping[str, Any], arrays: Mapping[str, Records]) -> dict[str, Records]:
    """`sequences` are [sequence, step], padded at the end with -1. Each step predicts the next by sampled softmax."""
    torch.manual_seed(0)
    sequences, size = torch.tensor(arrays["sequences"]), options["size"]
    counts = torch.bincount(sequences[sequences >= 0], minlength=options["items"]).float()
    log_shares = (counts.clamp(min=1) / counts.sum()).log()
    items, cell = torch.nn.Embedding(len(counts), size + 1, sparse=True), torch.nn.GRU(size, size, batch_first=True)
    with torch.no_grad():
        items.weight.normal_(0, 0.1)[:, size] = 0
    optimizers: list[torch.optim.Optimizer] = [
        torch.optim.SparseAdam(items.parameters(), _RATE),
        torch.optim.Adam(cell.parameters(), _RATE / 3),
    ]
    size_of_batch = min(len(sequences) // _LEAST_STEPS + 1, _BATCH)
    for _ in range(options["epochs"]):
        for batch in sequences[torch.randperm(len(sequences))].split(size_of_batch):
            states, _ = cell(functional.dropout(items(batch[:, :-1].clamp(min=0))[..., :size], 0.2))
            has_next = batch[:, 1:] >= 0
            states, wanted = functional.pad(states[has_next], (0, 1), value=1), batch[:, 1:][has_next]
            # Negatives drawn by popularity leave it out of the scores, so it is added to the bias below.
            others = torch.multinomial(counts, _NEGATIVES, replacement=True)
            wrong = (states @ items(others).T).masked_fill(wanted[:, None] == others, -1e9)
            scores = torch.column_stack([(states * items(wanted)).sum(1), wrong])
            functional.cross_entropy(scores, torch.zeros_like(wanted)).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
    vectors = items.weight.detach().numpy()
    vectors[:, size] += log_shares.numpy()
    names = {"input": "weight_ih_l0", "hidden": "weight_hh_l0", "input_bias": "bias_ih_l0", "hidden_bias": "bias_hh_l0"}
    weights = {ours: getattr(cell, theirs).detach().numpy() for ours, theirs in names.items()}
    return weights | {"items": np.where(counts.numpy()[:, None] > 0, vectors, 0)}
