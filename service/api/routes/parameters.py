"""Parameters and value checks that the item, user and event routes share."""

from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any
from urllib.parse import unquote

from fastapi import Depends, Query

from ccformer.common.errors import UserError
from ccformer.features.spec import parse_feature
from ccformer.features.values import InvalidFeatureError, parse_id, validate_features
from ccformer.service.context import ServiceContext
from ccformer.service.schemas import check_id


def _decode_id(encoded_id: str, field: str, validate: Callable[[object], str]) -> str:
    try:
        # With replacement characters, a DELETE would succeed and miss its target.
        return validate(unquote(encoded_id, errors="strict"))
    except UnicodeError:
        raise UserError("Percent-encode the ID as UTF-8", field) from None
    except ValueError as error:
        raise UserError(f"Invalid {field}: {error}", field) from None


async def _decode_user_id(user_id: str) -> str:
    return _decode_id(user_id, "user_id", check_id)


async def _decode_new_user_id(user_id: str) -> str:
    return _decode_id(user_id, "user_id", parse_id)


async def _decode_item_id(item_id: str) -> str:
    return _decode_id(item_id, "item_id", check_id)


UserId = Annotated[str, Depends(_decode_user_id)]
NewUserId = Annotated[str, Depends(_decode_new_user_id)]
"""Also rejects placeholders such as `undefined`, which stay valid for reads and erasure."""
ItemId = Annotated[str, Depends(_decode_item_id)]
Cursor = Annotated[str | None, Query(description="The previous page's next_cursor.")]
Limit = Annotated[int, Query(ge=1, le=1000)]


def check_feature_values(
    context: ServiceContext,
    group: str,
    records: Iterable[Mapping[str, Any] | None],
    field_template: str,
) -> None:
    """Reject a value that a loaded model would read as missing, such as the price "1,200".

    `field_template` is the path of a record in the request, with `{}` for its index.
    """
    features = [
        feature
        for model in context.ranker.models.loaded.values()
        for feature in getattr(model.manifest.spec, group).features
    ]
    feature_types = {feature.name: feature.kind for feature in features}
    vector_lengths = {f.name: f.quantizer.length for f in features if f.quantizer}
    for index, record in enumerate(records):
        try:
            if record:
                validate_features(record, feature_types)
                _check_vector_lengths(record, vector_lengths)
        except InvalidFeatureError as error:
            raise UserError(str(error), f"{field_template.format(index)}.{error.name}") from None


def _check_vector_lengths(record: Mapping[str, Any], expected_lengths: Mapping[str, int]) -> None:
    for name, expected in expected_lengths.items():
        if (vector := parse_feature("vector", record.get(name))) and len(vector) != expected:
            message = f"The vector feature {name!r} has {len(vector)} numbers, expected {expected}"
            raise InvalidFeatureError(name, message)
