"""CCFormer's sequence field S: temporal-positional encoding, token mixing and compression.

Beside the dimensions of base.py: G groups, M events in a group.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from ccformer.model.config import ModelConfig
from ccformer.model.layers import attention, build_padding_bias

MIN_GAP_HOURS = 1e-4  # The power's gradient is not a number at a gap of 0.


class TemporalPositionalEncoding(nn.Module):
    """S_group = (Wtime + Wpos) S_group, within each group of m neighboring events."""

    between: Tensor
    pairs: Tensor
    offsets: Tensor

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        m = self.m = config.group_events
        self.width = config.width
        self.log_alpha = nn.Parameter(torch.tensor(math.log(1 / m)))
        self.logit_beta = nn.Parameter(torch.tensor(1.0))
        self.log_gamma = nn.Parameter(torch.tensor(math.log(0.3)))
        self.w = nn.Parameter(torch.zeros(2 * m - 1))

        # |t_i - t_j| is the sum of the gaps between i and j. A sum of positive terms keeps its
        # precision in bf16, where a difference of times would not. Equal sums are shared.
        gap, i, j = torch.meshgrid([torch.arange(m)] * 3, indexing="ij")
        between = (torch.minimum(i, j) < gap) & (gap <= torch.maximum(i, j))
        between, pairs = between.flatten(1).float().unique(dim=1, return_inverse=True)
        self.register_buffer("between", between, persistent=False)
        self.register_buffer("pairs", functional.one_hot(pairs).T.float(), persistent=False)
        self.register_buffer("offsets", (i - j + m - 1)[0].flatten(), persistent=False)

    def get_decay(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return alpha, ln(beta) and gamma."""
        return self.log_alpha.exp(), functional.logsigmoid(self.logit_beta), self.log_gamma.exp()

    def forward(self, s_BLD: Tensor, gaps_BL: Tensor) -> Tensor:
        alpha, log_beta, gamma = self.get_decay()
        distance = (gaps_BL.reshape(-1, self.m) @ self.between).type_as(gaps_BL)
        log_distance = distance.clamp(min=MIN_GAP_HOURS).log()
        # alpha * beta ** (distance ** gamma); engines vectorize exp but not pow.
        w_time = (alpha * torch.exp(log_beta * torch.exp(gamma * log_distance))) @ self.pairs
        w_pos = self.w[self.offsets]
        weights_GMM = (w_time + w_pos).reshape(-1, self.m, self.m)
        mixed_GMD = weights_GMM @ s_BLD.reshape(-1, self.m, self.width)
        return mixed_GMD.reshape(s_BLD.shape[0], -1, self.width)


class SubspaceMixing(nn.Module):
    """A gated network over vectors of m events x n channels, with its own weights per n."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.m, self.n, self.width = config.group_events, config.group_channels, config.width
        self.subspaces, size = self.width // self.n, self.m * self.n
        self.w_gate, self.w_value, self.w_out = (
            nn.Parameter(torch.randn(self.subspaces, size, size) * scale / math.sqrt(size))
            for scale in (0.6, 0.6, 0.2)
        )

    def forward(self, s_BLD: Tensor, mask_BL: Tensor) -> Tensor:
        m, n, subspaces = self.m, self.n, self.subspaces
        x = s_BLD.reshape(-1, m, subspaces, n).permute(2, 0, 1, 3).reshape(subspaces, -1, m * n)
        z = (functional.silu(x @ self.w_gate) * (x @ self.w_value)) @ self.w_out
        z = z.reshape(subspaces, -1, m, n).permute(1, 2, 0, 3)
        return z.reshape(s_BLD.shape[0], -1, self.width)


class SelfAttentionMixing(nn.Module):
    """The paper's ablation: self-attention over the whole history in place of token mixing."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.w_qkv = nn.Linear(config.width, 3 * config.width, bias=False)
        self.w_out = nn.Linear(config.width, config.width, bias=False)
        self.config = config

    def forward(self, s_BLD: Tensor, mask_BL: Tensor) -> Tensor:
        q, k, v = self.w_qkv(s_BLD).chunk(3, -1)
        out: Tensor = self.w_out(attention(self.config, q, k, v, build_padding_bias(mask_BL)))
        return out


class Compression(nn.Module):
    """S_next = Conv1D(S, kernel k, stride s), padded on the left only."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.overlap = config.kernel - config.stride
        self.conv = nn.Conv1d(config.width, config.width, config.kernel, config.stride, bias=False)
        with torch.no_grad():  # Start near an average, so that deep blocks see the items initially.
            self.conv.weight.mul_(0.3).add_(torch.eye(config.width)[..., None] / config.kernel)

    def forward(self, s_BLD: Tensor, before_BLD: Tensor) -> Tensor:
        """`before` is the k - s tokens that precede `s`: zeros at the start of a history."""
        padded_BDL = torch.cat([before_BLD.type_as(s_BLD), s_BLD], 1).transpose(1, 2)
        out_BDL: Tensor = self.conv(padded_BDL)
        return out_BDL.transpose(1, 2)
