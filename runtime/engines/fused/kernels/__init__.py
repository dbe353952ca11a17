"""One kernel for each operator of a plan."""

from typing import Any

from ccformer.runtime.engines.fused.kernels import rowwise
from ccformer.runtime.engines.fused.kernels.attention import AttentionKernel
from ccformer.runtime.engines.fused.kernels.base import Kernel
from ccformer.runtime.engines.fused.kernels.embedding import EmbedKernel
from ccformer.runtime.engines.fused.kernels.folded_attention import FoldedAttentionKernel
from ccformer.runtime.engines.fused.kernels.key_values import PackKeyValuesKernel
from ccformer.runtime.engines.fused.kernels.linear import LinearKernel
from ccformer.runtime.engines.fused.kernels.swiglu import SwiGLUKernel
from ccformer.runtime.engines.fused.kernels.temporal import TemporalMixingKernel

KERNELS: dict[str, type[Kernel[Any]]] = {
    "attention": AttentionKernel,
    "dot_interaction": rowwise.DotInteractionKernel,
    "elementwise": rowwise.ElementwiseKernel,
    "embed": EmbedKernel,
    "folded_attention": FoldedAttentionKernel,
    "linear": LinearKernel,
    "normalize": rowwise.NormalizeKernel,
    "pack_key_values": PackKeyValuesKernel,
    "pool": rowwise.PoolKernel,
    "reduce": rowwise.ReduceKernel,
    "split_row": rowwise.SplitRowKernel,
    "swiglu": SwiGLUKernel,
    "temporal_mixing": TemporalMixingKernel,
}
