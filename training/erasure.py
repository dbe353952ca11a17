"""Removes erased users from a vocabulary and a model. Importing this module imports no torch."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from ccformer.features.arrays import Bools, Ints, TableRows
from ccformer.features.encoder import Encoder
from ccformer.features.vocabulary import POOLED, Vocabulary

if TYPE_CHECKING:
    from ccformer.training.trainable_model import TrainableModel


def find_user_keys(encoder: Encoder, users: Ints) -> Bools:
    """Return a mask over the vocabulary that marks the ids of these user hashes."""
    return np.isin(encoder.vocabulary.keys, encoder.user.get_id_keys(users))


def remove_user_keys(encoder: Encoder, users: Ints) -> tuple[Vocabulary, TableRows]:
    """Return the vocabulary without these users, and the table rows that were theirs alone."""
    is_removed, vocabulary = find_user_keys(encoder, users), encoder.vocabulary
    rows = vocabulary.rows[is_removed]
    retained = Vocabulary(vocabulary.keys[~is_removed], vocabulary.rows[~is_removed])
    return retained, rows[rows != POOLED]


def remove_users_from_model(ranker: "TrainableModel", users: Ints) -> "TrainableModel":
    """Return a ranker to which these users are unknown. Their rows are zeroed in place."""
    vocabulary, rows = remove_user_keys(ranker.encoder, users)
    encoder = Encoder(ranker.encoder.spec, vocabulary)
    tensors = {name: tensor for name, tensor in vars(ranker.table).items() if tensor is not None}
    for tensor in tensors.values():
        tensor[rows.tolist()] = 0
    # The vocabulary allocates new rows after its highest one, so the table must end there.
    truncated = {name: tensor[: encoder.table_row_count] for name, tensor in tensors.items()}
    return replace(ranker, encoder=encoder, table=replace(ranker.table, **truncated))
