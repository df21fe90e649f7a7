"""FM, Wide & Deep and DeepFM in PyTorch. Only the child process imports this."""

import torch
from torch import Tensor, nn

from freshfeed.config.learning import Networks


def pairs(factors: Tensor) -> Tensor:
    """[sample, factor]: the sum of the products over all pairs of fields, in linear time (Rendle 2010)."""
    return (factors.sum(1).square() - factors.square().sum(1)) / 2


class Net(nn.Module):
    """A weight per field, plus the pairs of an FM, a perceptron on the same factors, or both. Each goal has a head.

    Only the `crossed` fields have factors. The position is not among them, so it moves all margins alike.
    """

    def __init__(
        self, name: str, rows: int, values: list[float], crossed: list[int], goals: int, config: Networks
    ) -> None:
        super().__init__()
        self.crossed = nn.Buffer(torch.tensor(crossed, dtype=torch.int64))
        self.values = nn.Buffer(torch.tensor(values))
        self.bias = nn.Parameter(torch.zeros(goals))
        self.weights = nn.Parameter(torch.zeros(goals, rows))
        self.factors = nn.Parameter(0.01 * torch.randn(rows, config.factors))
        self.of_pairs = None if name == "wide_deep" else nn.Parameter(torch.ones(config.factors, goals))
        self.deep = None if name == "fm" else _perceptron(len(crossed) * config.factors, config.hidden, goals)
        self.forget_unknown()

    def forward(self, rows: Tensor) -> Tensor:
        """From [sample, field] to [sample, goal]."""
        rows = rows.long()
        each_goal = rows.view(1, -1).expand(len(self.weights), -1)
        weights = self.weights.gather(1, each_goal).view(len(self.weights), -1, rows.shape[1])
        margins: Tensor = self.bias + (weights @ self.values).T
        crossed = rows.index_select(1, self.crossed)
        factors = self.factors.index_select(0, crossed.view(-1)).view(-1, len(self.crossed), self.factors.shape[1])
        if self.of_pairs is not None:
            margins = margins + pairs(factors) @ self.of_pairs
        if self.deep is not None:
            margins = margins + self.deep(factors.flatten(1))
        return margins

    @torch.no_grad()
    def forget_unknown(self) -> None:
        self.weights[:, 0] = self.factors[0] = 0


def _perceptron(inputs: int, hidden: list[int], outputs: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for before, after in zip([inputs, *hidden], hidden, strict=False):
        layers += nn.Linear(before, after), nn.ReLU()
    last = nn.Linear(hidden[-1], outputs, bias=False)
    nn.init.zeros_(last.weight)  # so that it starts from its offsets
    return nn.Sequential(*layers, last)
