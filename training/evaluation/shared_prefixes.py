"""Encodes a batch of histories once per shared prefix.

A user's consecutive requests differ only in their newest events, and CCFormer encodes an aligned
chunk from that chunk and a carry alone. So the longest history of each such run (its base) is
encoded whole, and of the others only the last chunk (the suffix). The result is exact.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ccformer.features.arrays import Ints
from ccformer.features.encoder import EncodedHistory
from ccformer.model.base import Events, HistoryTensors
from ccformer.model.ccformer import CCFormer


class SharedPrefixes(NamedTuple):
    base_requests: Ints
    """The requests whose histories are encoded whole."""
    base_indices: Ints
    """For each request, the index of its base in `base_requests`."""
    prefix_lengths: Ints
    """For each request, the positions that it shares with its base: all but its last chunk."""
    suffixes: EncodedHistory


def find_shared_prefixes(histories: EncodedHistory, alignment: int) -> SharedPrefixes:
    prefix_lengths = (histories.mask.sum(1).astype(np.int64) - 1) // alignment * alignment
    is_in_prefix = np.arange(histories.mask.shape[1]) < prefix_lengths[:-1, None]
    is_continued = prefix_lengths[:-1] <= prefix_lengths[1:]
    for array in (histories.rows, histories.actions, histories.gaps[..., None]):
        is_continued &= ~((array[:-1] != array[1:]).any(2) & is_in_prefix).any(1)
    is_base = np.append(~is_continued, True)
    suffix_indices = (
        np.arange(len(is_base))[:, None],
        prefix_lengths[:, None] + np.arange(alignment),
    )
    suffixes = EncodedHistory(*(array[suffix_indices] for array in histories))
    base_indices = np.cumsum(is_base) - is_base
    return SharedPrefixes(np.flatnonzero(is_base), base_indices, prefix_lengths, suffixes)


def encode_suffixes(
    model: CCFormer, prefixes: SharedPrefixes, base_events: Events, suffix_events: Events
) -> HistoryTensors:
    """Return each request's keys and values. Masked positions may contain the base's."""
    device, (base_count, length, width) = base_events.mask_BL.device, base_events.items_BLD.shape
    bases_B1, prefix_lengths_B1 = (
        torch.as_tensor(array, device=device)[:, None]
        for array in (prefixes.base_indices, prefixes.prefix_lengths)
    )
    overlap = model.config.kernel - model.config.stride
    no_carry = torch.zeros(base_count, overlap, width, device=device)
    base_tensors, sequences = model.encode_chunk(base_events, [no_carry] * len(model.compressions))

    def locate_tokens(tensor_BLD: Tensor, start: int, end: int) -> Tensor:
        """Return token indices relative to the end of each prefix, at this tensor's stride."""
        stride = length // tensor_BLD.shape[1]
        return prefix_lengths_B1 // stride + torch.arange(start, end, device=device)

    has_prefix_B11 = prefix_lengths_B1[..., None] > 0
    carry = [s[bases_B1, locate_tokens(s, -overlap, 0)] * has_prefix_B11 for s in sequences]
    requests_B1 = torch.arange(len(bases_B1), device=device)[:, None]
    tensors = []
    for base, suffix in zip(base_tensors, model.encode_chunk(suffix_events, carry)[0], strict=True):
        tensors.append(base.index_select(0, bases_B1[:, 0]))
        tensors[-1][requests_B1, locate_tokens(base, 0, suffix.shape[1])] = suffix
    return tuple(tensors)
