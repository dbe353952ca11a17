"""SASRec (Kang and McAuley, arXiv 1808.09781): causal self-attention, read at the newest event."""

from torch import Tensor, nn

from ccformer.model.base import Events, HistoryTensors, Query
from ccformer.model.baselines.layers import BaselineModel, InterestHead, TimedEventTokens
from ccformer.model.config import ModelConfig
from ccformer.model.layers import attention, build_mlp, build_padding_bias, count_later_events


class SASRecBlock(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        d, self.config = config.width, config
        self.attention_norm, self.ffn_norm = nn.LayerNorm(d), nn.LayerNorm(d)
        self.w_q, self.w_k, self.w_v = (nn.Linear(d, d, bias=False) for _ in range(3))
        self.ffn = build_mlp(d, d, d)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, sequence: Tensor, bias: Tensor | None) -> Tensor:
        """Without a bias, `x` is `sequence`. The causal mask then hides the padding."""
        normed = self.attention_norm(sequence)
        queries = normed if bias is None else self.attention_norm(x)
        q, k, v = self.w_q(queries), self.w_k(normed), self.w_v(normed)
        x = x + self.dropout(attention(self.config, q, k, v, bias))
        out: Tensor = x + self.dropout(self.ffn(self.ffn_norm(x)))
        return out


class SASRec(BaselineModel):
    """The whole encoder is shared: candidates read only its output vector."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.event_tokens = TimedEventTokens(config)
        self.blocks = nn.ModuleList(SASRecBlock(config) for _ in range(config.blocks))
        self.norm = nn.LayerNorm(config.width)
        self.head = InterestHead(config)

    def encode_history(self, events: Events) -> HistoryTensors:
        x, mask_BL = self.event_tokens(events), events.mask_BL
        *early, last = self.blocks
        for block in early:
            x = block(x, x, None)
        newest_B1D = ((count_later_events(mask_BL) == 0).type_as(mask_BL) * mask_BL)[:, None] @ x
        return (self.norm(last(newest_B1D, x, build_padding_bias(mask_BL))),)

    def compute_logits(self, query: Query, history: HistoryTensors) -> Tensor:
        logits_BCT: Tensor = self.head(query, *history)
        return logits_BCT
