"""CCFormer's cross-field attention: users read the sequence, and candidates read both."""

import torch
from torch import Tensor, nn

from ccformer.model.config import ModelConfig
from ccformer.model.layers import (
    SwiGLU,
    build_padding_bias,
    count_later_events,
    init_scaled_identity,
    merge_heads,
    rms_norm,
    split_heads,
)


class CrossAttention(nn.Module):
    """Multi-head softmax attention, written out.

    With few queries and a bias that is learned, this trains faster than torch's fused call.
    """

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.width, self.heads, self.head_width = width, heads, width // heads
        self.scale: float | None = self.head_width**-0.5

    def forward(self, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None) -> Tensor:
        if self.scale:
            query = query * self.scale
        q, k, v = (split_heads(x, self.heads, self.head_width) for x in (query, key, value))
        logits = q @ k.transpose(2, 3)
        if bias is not None:
            logits = logits + bias.type_as(logits)
        return merge_heads(logits.softmax(-1) @ v, self.width)


def _centered_log1p(x: Tensor) -> Tensor:
    """log1p minus a constant, which softmax ignores: bf16 is more precise near 0."""
    return torch.log((x + 1) / 32)


class RecencyBias(nn.Module):
    """-a * log1p(tokens from the end) - b * log1p(hours before the newest event), per head."""

    def __init__(self, heads: int) -> None:
        super().__init__()
        self.a = nn.Parameter(torch.linspace(0, 1.5, heads))
        self.b = nn.Parameter(torch.zeros(heads))

    def forward(self, ages_BL: Tensor, mask_BL: Tensor) -> Tensor:
        later_BL = count_later_events(mask_BL).type_as(ages_BL)
        by_position = self.a[:, None, None] * _centered_log1p(later_BL)[:, None, None]
        by_age = self.b[:, None, None] * _centered_log1p(ages_BL)[:, None, None]
        return -by_position - by_age


class CandidateUpdate(nn.Module):
    """dT = [Attn(Qts, Ks, Vs); Attn(Qtu, Ku, Vu)] Wto"""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        d, self.user_tokens = config.width, config.user_tokens
        self.w_tu, self.w_uk, self.w_uv = (nn.Linear(d, d, bias=False) for _ in range(3))
        self.w_to = nn.Linear(2 * d, d, bias=False)
        self.attention = CrossAttention(d, config.heads)

    def forward(self, t_from_s: Tensor, t_normed: Tensor, u_normed: Tensor) -> Tensor:
        q_tu, k_u, v_u = self.w_tu(t_normed), self.w_uk(u_normed), self.w_uv(u_normed)
        t_from_u = self.attention(q_tu, k_u, v_u, None)
        d_t: Tensor = self.w_to(torch.cat([t_from_s, t_from_u], -1))
        return d_t


class CrossFieldAttention(nn.Module):
    """Updates U and T. Candidates are only ever queries, so they never affect each other."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        d, self.user_tokens = config.width, config.user_tokens
        self.swiglu_u, self.swiglu_t = SwiGLU(d, 2 * d), SwiGLU(d, 2 * d)
        self.w_uq, self.w_uo, self.w_ts = (nn.Linear(d, d, bias=False) for _ in range(3))
        self.update = CandidateUpdate(config)
        self.attention = CrossAttention(d, config.heads)
        self.recency = RecencyBias(config.heads) if config.recency_bias else None
        self.dropout = nn.Dropout(config.dropout)
        init_scaled_identity(self.w_ts.weight)
        self.swiglu_t.out.weight.data.mul_(0.1)  # Starts near the identity.

    def forward(
        self, u: Tensor, t: Tensor, k_s: Tensor, v_s: Tensor, ages_BL: Tensor, mask_BL: Tensor
    ) -> tuple[Tensor, Tensor]:
        bias = build_padding_bias(mask_BL)
        if self.recency is not None:
            bias = bias + self.recency(ages_BL, mask_BL)

        u = u + self.dropout(self.swiglu_u(rms_norm(u)))
        t = t + self.dropout(self.swiglu_t(rms_norm(t)))
        u_normed, t_normed = rms_norm(u), rms_norm(t)
        q_u, q_ts = self.w_uq(u_normed), self.w_ts(t_normed)

        # Both fields read S with the same keys and values, so one call computes both.
        from_s = self.attention(torch.cat([q_u, q_ts], 1), k_s, v_s, bias)
        u_from_s, t_from_s = from_s[:, : self.user_tokens], from_s[:, self.user_tokens :]
        d_u, d_t = self.w_uo(u_from_s), self.update(t_from_s, t_normed, u_normed)
        return u + self.dropout(d_u), t + self.dropout(d_t)
