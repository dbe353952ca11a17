"""Maps an id and its features to rows of the embedding table.

There are three steps, so that the results of the expensive ones can be cached:
  tokenize               values -> 64-bit tokens                           needs only the spec
  lookup_feature_ids     tokens -> feature ids; dates remain times         needs the vocabulary
  get_embedding_indices  feature ids at a given time -> embedding indices
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from ccformer.features.arrays import Bools, Ints, TableRows
from ccformer.features.history_kernels import NO_DATE, DateBins, resolve_feature_ids
from ccformer.features.history_kernels import START_ROW as START_ROW
from ccformer.features.ids import NO_ID, hash_id
from ccformer.features.lookup_kernel import FIELD_RULES, KEEP_POSITIONS, write_feature_ids
from ccformer.features.lookup_kernel import PADDING_ROW as PADDING_ROW
from ccformer.features.spec import NO_TOKEN, Feature, FeatureGroup, Record
from ccformer.features.vocabulary import UNSEEN, Vocabulary

RESERVED_ROWS = 2


class GroupEncoder:
    """Encodes items, users or contexts. Field 0 is the id, and each feature is one more field."""

    def __init__(
        self, name: str, group: FeatureGroup, vocabulary: Vocabulary, first_row: int
    ) -> None:
        self.group = group
        self.vocabulary = vocabulary
        self.field_names = ["id", *(feature.name for feature in group.features)]
        widths = [2 if group.pool_rows else 1, *(feature.slots for feature in group.features)]
        self.column_fields = np.repeat(np.arange(len(widths)), widths)
        self.first_columns = np.cumsum([0, *widths[:-1]])
        self.column_count = len(self.column_fields)

        self._field_unknown_rows = first_row + np.arange(len(widths), dtype=np.int32)
        self.unknown_rows = np.full(self.column_count, PADDING_ROW, np.int32)
        """The embedding indices of an unknown id without features."""
        self.unknown_rows[self.first_columns] = self._field_unknown_rows
        self._first_pool_row = first_row + len(widths)
        self.end_row = self._first_pool_row + group.pool_rows

        self._salts = {
            feature.name: hash_id(f"{name}.1.{feature.name}") for feature in group.features
        }
        self._id_salt = hash_id(f"{name}.0.id")
        token_ends = np.cumsum([1, *(feature.token_count for feature in group.features)])
        self._token_count = int(token_ends[-1])
        self._token_slices = [slice(*bounds) for bounds in pairwise(token_ends.tolist())]
        kinds = ["id", *(feature.kind for feature in group.features)]
        self._field_layouts = np.column_stack(
            (
                [FIELD_RULES.get(kind, KEEP_POSITIONS) for kind in kinds],
                [0, *token_ends[:-1]],
                token_ends,
                self.first_columns,
                self.first_columns + widths,
                [self._id_salt, *self._salts.values()],
                self._field_unknown_rows,
            )
        )
        self.date_bins = self._build_date_bins()

    def list_feature_columns(self) -> list[tuple[Feature, int]]:
        """Return each feature with the index of its first column."""
        return list(zip(self.group.features, self.first_columns[1:].tolist(), strict=True))

    def tokenize(self, ids: Ints, records: Sequence[Record]) -> Ints:
        tokens = np.full((len(ids), self._token_count), NO_TOKEN)
        tokens[:, 0] = np.where(ids == NO_ID, NO_TOKEN, ids)
        for feature, columns in zip(self.group.features, self._token_slices, strict=True):
            if records:
                values = [record.get(feature.name) for record in records]
                tokens[:, columns] = feature.tokenize_column(values)
        return tokens

    def get_id_keys(self, ids: Ints) -> Ints:
        """Return the vocabulary keys of id hashes."""
        return ids ^ self._id_salt

    def list_vocabulary_keys(self, tokens: Ints) -> tuple[Ints, Ints]:
        """Return the vocabulary keys of the ids in `tokens`, and those of all feature values."""
        id_keys = self.get_id_keys(tokens[tokens[:, 0] != NO_TOKEN, 0])
        bin_keys = map(self.list_bin_keys, self.group.features)
        return id_keys, np.concatenate([id_keys[:0], *self.list_feature_keys(tokens), *bin_keys])

    def list_feature_keys(self, tokens: Ints) -> list[Ints]:
        """Return each feature's vocabulary keys, with one entry per occurrence in `tokens`.

        Bins, topics and quantizer codes are left out: see `list_bin_keys`.
        """
        keys = []
        for feature, columns in zip(self.group.features, self._token_slices, strict=True):
            values = tokens[:, columns]
            is_bin = (feature.kind == "date") | ((values >= 0) & (values < feature.bin_count))
            keys.append(values[(values != NO_TOKEN) & ~is_bin] ^ self._salts[feature.name])
        return keys

    def list_bin_keys(self, feature: Feature) -> Ints:
        """Return the keys of all of a feature's age bins, or topics and quantizer codes."""
        return np.arange(feature.bin_count) ^ self._salts[feature.name]

    def lookup_bin_rows(self, feature: Feature) -> TableRows:
        return self.vocabulary.lookup_rows(self.list_bin_keys(feature))

    def lookup_feature_ids(self, tokens: Ints) -> TableRows:
        """A value that training never saw becomes the negative of its field's unknown row."""
        if tokens.shape[1:] != (self._token_count,):
            raise ValueError(
                f"tokens.shape={tokens.shape} does not have {self._token_count} columns"
            )
        feature_ids = np.empty((len(tokens), self.column_count), np.int32)
        vocabulary = self.vocabulary
        write_feature_ids(
            np.ascontiguousarray(tokens),
            self._field_layouts,
            vocabulary.keys,
            vocabulary.rows,
            self._first_pool_row,
            self.group.pool_rows,
            feature_ids,
        )
        return feature_ids

    def encode(self, ids: Ints, records: Sequence[Record]) -> TableRows:
        return self.lookup_feature_ids(self.tokenize(ids, records))

    def get_embedding_indices(self, feature_ids: TableRows, times: Ints | int) -> TableRows:
        """Return indices of the same shape. Each date becomes the bin of its age at `times`."""
        if len(self.date_bins[0]) == 0:
            return np.abs(feature_ids)
        if not isinstance(times, int):
            times = np.broadcast_to(times, feature_ids.shape[:-1])
        flat_ids = np.ascontiguousarray(feature_ids).reshape(-1, self.column_count)
        indices = np.empty_like(flat_ids)
        resolve_feature_ids(flat_ids, np.ravel(times), self.date_bins, indices)
        return indices.reshape(feature_ids.shape)

    def is_known(self, feature_ids: TableRows) -> Bools:
        """Return whether training saw each id."""
        known: Bools = np.abs(feature_ids[..., 0]) != self.unknown_rows[0]
        return known

    def count_missing_and_unseen(self, feature_ids: TableRows) -> tuple[Ints, Ints]:
        """Return, per field, how many values are missing and how many training never saw."""
        first_ids = feature_ids[:, self.first_columns]
        missing = first_ids == self._field_unknown_rows
        unseen = first_ids == -self._field_unknown_rows
        for column in self.date_bins[0]:
            missing[:, self.column_fields[column]] = feature_ids[:, column] == NO_DATE
            unseen[:, self.column_fields[column]] = False
        return missing.sum(0), unseen.sum(0)

    def _build_date_bins(self) -> DateBins:
        dates = [pair for pair in self.list_feature_columns() if pair[0].kind == "date"]
        edge_count = max((len(feature.edges) for feature, _ in dates), default=0)
        edges = np.full((len(dates), edge_count), np.inf)
        bin_rows = np.empty((len(dates), edge_count + 2), np.int32)
        for index, (feature, column) in enumerate(dates):
            rows, unknown_row = self.lookup_bin_rows(feature), self.unknown_rows[column]
            edges[index, : len(feature.edges)] = feature.edges
            bin_rows[index] = unknown_row
            bin_rows[index, : len(rows)] = np.where(rows == UNSEEN, unknown_row, rows)
        return np.array([column for _, column in dates], np.int64), edges, bin_rows
