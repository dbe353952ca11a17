import numpy as np
import pytest

from ccformer.common.time_utils import DAY, HOUR, parse_time
from ccformer.features.encoder import Encoder
from ccformer.features.history import History, HistoryRule
from ccformer.features.ids import hash_id, hash_ids
from ccformer.features.spec import Feature, FeatureGroup, FeatureSpec

FEATURES = (
    Feature(name="year", kind="category"),
    Feature(name="tags", kind="list", slots=2),
    Feature(name="price", kind="number", edges=(10,)),
    Feature(name="added", kind="date", edges=(24 * 60,)),
)
RECORDS = [
    {"year": "1995", "tags": "a|b", "price": "3.5", "added": "2026-05-01"},
    {"year": "007", "tags": "c", "price": "11"},
]
ADDED = parse_time("2026-05-01")


def build_encoder(ids, records, pool_rows=0, pooled=()):
    rule = HistoryRule(16, ("click",), sees_ignored=True)
    empty = Encoder(
        FeatureSpec(history=rule, item=FeatureGroup(features=FEATURES, pool_rows=pool_rows))
    )
    id_keys, others = empty.item.list_vocabulary_keys(empty.item.tokenize(hash_ids(ids), records))
    return empty.extend_vocabulary(id_keys, np.isin(ids, pooled)).extend_vocabulary(others)


ENCODER = build_encoder(["x", "y"], RECORDS)


def encode_item(item, record, time=ADDED, encoder=ENCODER):
    return encoder.item.get_embedding_indices(
        encoder.item.encode(hash_ids([item]), [record]), time
    )[0].tolist()


def test_hashes_are_stable_and_tell_odd_ids_apart():
    ids = ["007", "7", "NA", "0", "a/b", str(2**53), str(2**53 + 1), "é"]
    assert hash_ids(ids).tolist() == [hash_id(text) for text in ids]
    assert len(set(hash_ids(ids))) == len(ids)
    assert hash_id("") == 0x2D06800538D394C2  # XXH3's own test vector: stores depend on it.


def test_json_values_encode_as_their_cells_do():
    json_record = {"year": 1995.0, "tags": ["b", "a"], "price": 3.5, "added": ADDED // 1000}
    assert encode_item("x", json_record) == encode_item("x", RECORDS[0])


def test_what_training_never_saw_is_unknown_and_not_another_row():
    unseen_values = {"year": "7", "tags": "z", "price": "cheap", "added": "soon"}
    assert (
        encode_item("new", unseen_values)
        == encode_item("new", {})
        == ENCODER.item.unknown_rows.tolist()
    )
    assert encode_item("x", {"tags": "z|c"}) == encode_item("x", {"tags": "c"})
    feature_ids = ENCODER.item.encode(hash_ids(["new", "x"]), [unseen_values, {}])
    assert ENCODER.item.is_known(feature_ids).tolist() == [False, True]
    missing, unseen = ENCODER.item.count_missing_and_unseen(feature_ids)
    assert (missing.tolist(), unseen.tolist()) == ([0, 1, 1, 2, 2], [1, 1, 1, 0, 0])


def test_a_date_is_read_as_an_age():
    fresh, same_day, old = (encode_item("x", RECORDS[0], ADDED + age) for age in (0, HOUR, 2 * DAY))
    assert fresh == same_day
    assert fresh[:-1] == old[:-1]
    assert fresh[-1] != old[-1]


def test_double_hashing_shares_rows_but_not_with_unknown_ids():
    ids = [f"i{n}" for n in range(1000)]
    encoder = build_encoder(ids, [{}] * 1000, pool_rows=300, pooled=ids[10:])
    pairs = encoder.item.encode(hash_ids(ids), [{}] * 1000)[:, :2]
    assert encoder.table_row_count < 330
    assert len({frozenset(pair) for pair in pairs.tolist()}) > 975
    assert not np.isin(pairs[:10, 0], pairs[10:]).any()
    assert encode_item("new", {}, encoder=encoder) == encoder.item.unknown_rows.tolist()


def test_an_extended_vocabulary_keeps_its_rows():
    extended = ENCODER.extend_vocabulary(
        ENCODER.item.list_vocabulary_keys(ENCODER.item.tokenize(hash_ids(["x", "z"]), [{}, {}]))[0]
    )
    assert encode_item("x", RECORDS[0], encoder=extended) == encode_item("x", RECORDS[0])
    assert (
        encode_item("z", {}, encoder=extended)[0]
        == ENCODER.table_row_count
        == extended.table_row_count - 1
    )


def test_times_are_subtracted_exactly():
    times = ADDED + np.array([0, 1000 * HOUR, 1000 * HOUR + 3600])
    history = History(hash_ids("xyx"), times, np.ones((3, 1), bool))
    encoded = ENCODER.encode_history(history, ENCODER.item.encode(history.items, [{}] * 3), 8)
    assert encoded.gaps == pytest.approx([0, 0, 1000, 1e-6, 0, 0, 0, 0])
    assert encoded.ages == pytest.approx([1000, 1000, 1e-6, 0, 0, 0, 0, 0])
    assert encoded.mask.tolist() == [1, 1, 1, 1, 0, 0, 0, 0]
