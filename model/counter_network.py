"""The network through which every model reads the live counters."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from ccformer.model.config import ModelConfig

_HIDDEN = 64


class CounterNetwork(nn.Module):
    """One hidden layer with two outputs: a term of the candidate's token, and one of its logits."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.hidden = nn.Linear(config.counter_count, _HIDDEN)
        self.to_token = nn.Linear(_HIDDEN, config.width, bias=False)
        self.to_logits = nn.Linear(_HIDDEN, config.tasks, bias=False)

    @torch.no_grad()
    def init_linear_logits(self, slopes_TN: Tensor, biases_T: Tensor) -> None:
        """Make the logits linear in the counters, with two units a task: SiLU(x) - SiLU(-x) = x."""
        count = min(len(biases_T), _HIDDEN // 4)
        for units, sign in ((slice(count), 1), (slice(count, 2 * count), -1)):
            self.hidden.weight[units] = sign * slopes_TN[:count]
            self.hidden.bias[units] = sign * biases_T[:count]
        identity = torch.eye(len(biases_T), count)
        self.to_logits.weight.zero_()[:, : 2 * count] = torch.cat([identity, -identity], 1)

    def forward(self, counters_BCN: Tensor) -> tuple[Tensor, Tensor]:
        hidden = functional.silu(self.hidden(counters_BCN))
        return self.to_token(hidden), self.to_logits(hidden)


def build_counter_network(config: ModelConfig) -> CounterNetwork | None:
    return CounterNetwork(config) if config.counter_count else None
