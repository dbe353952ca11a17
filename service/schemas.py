"""The API's request and response models, with their limits. The client imports this module."""

from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any, Literal, NotRequired, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    GetPydanticSchema,
    PlainValidator,
    StrictBool,
    StrictInt,
    TypeAdapter,
    ValidatorFunctionWrapHandler,
    WithJsonSchema,
    WrapValidator,
    with_config,
)
from pydantic_core import PydanticCustomError, core_schema
from typing_extensions import TypedDict

from ccformer.features.events import MAX_ACTIONS
from ccformer.features.values import (
    MAX_ID_BYTES,
    MAX_VECTOR_LENGTH,
    is_placeholder_id,
    parse_id,
    parse_request_id,
    parse_timestamp,
)

T = TypeVar("T")

MAX_CANDIDATES = 10_000
MAX_INLINE_EVENTS = 20_000
MAX_WRITE_ROWS = 10_000
MAX_FEATURES = 256
MAX_TEXT_LENGTH = 10_000
MAX_LIST_LENGTH = 1_000
MAX_RELATED_ITEMS = 100
MAX_FILTER_FEATURES = 32
MAX_LIMITED_FEATURES = 8

_ID_RULE = f"An id is text of 1 to {MAX_ID_BYTES} bytes, or an integer"
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def check_id(value: object) -> str:
    """Check only type and length, so that every stored id can be read, ranked and deleted."""
    text = str(value) if type(value) is int else value
    if not isinstance(text, str) or not 0 < len(text.encode()) <= MAX_ID_BYTES:
        raise ValueError(_ID_RULE)
    return text


def _wrap_parser(parse: Callable[[object], T]) -> Callable[[object], T]:
    """Turn the sentence fragment that a `features.values` parser raises into a message."""

    def validate(value: object) -> T:
        try:
            return parse(value)
        except ValueError as error:
            context = {"reason": str(error)}
            raise PydanticCustomError("value", "The value {reason}", context) from None

    return validate


def _parse_datetime(value: object) -> datetime:
    if isinstance(value, datetime):
        return value
    return _EPOCH + timedelta(microseconds=parse_timestamp(value))


def _set_union_message(message: str) -> GetPydanticSchema:
    """Make a union fail with one `message`, instead of one for each of its members."""
    return GetPydanticSchema(
        lambda source, handler: (
            {**handler(source), "custom_error_type": "value", "custom_error_message": message}
        )
    )


def _build_request_config(**example: Any) -> ConfigDict:
    # Ids seldom repeat, so pydantic's string cache would only cost time.
    return ConfigDict(
        extra="forbid", cache_strings="keys", json_schema_extra={"examples": [example]}
    )


# Text too short to exceed the limit in any script is accepted without a call into Python.
_ID_SCHEMA = core_schema.union_schema(
    [
        core_schema.str_schema(strict=True, min_length=1, max_length=MAX_ID_BYTES // 4),
        core_schema.no_info_plain_validator_function(check_id),
    ],
    mode="left_to_right",
    custom_error_type="id",
    custom_error_message=_ID_RULE,
    serialization=core_schema.simple_ser_schema("str"),
)
# Epoch seconds and milliseconds of 2001 to 2030, and RFC 3339, are unambiguous. pydantic parses
# them ten times as fast as `parse_timestamp`, which matters for a long inline history.
_COMMON_TIME_SCHEMAS = (
    core_schema.int_schema(strict=True, ge=10**9, lt=19 * 10**8),
    core_schema.int_schema(strict=True, ge=10**12, lt=19 * 10**11),
    # pydantic rounds the binary value, so it may differ near half a microsecond.
    core_schema.str_schema(coerce_numbers_to_str=True, pattern=r"^1[0-8]\d{8}\.\d{1,6}[0-37-9]?$"),
    core_schema.str_schema(
        strict=True, pattern=r"^2\d{3}-\d\d-\d\dT[\d:.]{8,15}(Z|[+-][\d:]{5})?$"
    ),
)
_TIME_SCHEMA = core_schema.no_info_after_validator_function(
    _wrap_parser(_parse_datetime),
    core_schema.union_schema(
        [
            *(
                core_schema.chain_schema([schema, core_schema.datetime_schema()])
                for schema in _COMMON_TIME_SCHEMAS
            ),
            core_schema.any_schema(),
        ],
        mode="left_to_right",
    ),
    serialization=core_schema.simple_ser_schema("any"),
)
_ID_JSON_SCHEMA = {"type": ["string", "integer"], "minLength": 1, "maxLength": MAX_ID_BYTES}

Id = Annotated[str, GetPydanticSchema(lambda *_: _ID_SCHEMA), WithJsonSchema(_ID_JSON_SCHEMA)]
WrittenId = Annotated[str, PlainValidator(_wrap_parser(parse_id)), WithJsonSchema(_ID_JSON_SCHEMA)]
"""An id that will be stored, so that a placeholder such as "undefined" is an error."""
RequestId = Annotated[
    str | None,
    PlainValidator(_wrap_parser(parse_request_id)),
    WithJsonSchema({"anyOf": [_ID_JSON_SCHEMA, {"type": "null"}]}),
]
"""A placeholder such as "undefined" becomes None."""
Time = Annotated[
    datetime,
    GetPydanticSchema(lambda *_: _TIME_SCHEMA),
    WithJsonSchema(
        {
            "anyOf": [{"type": "string", "format": "date-time"}, {"type": "number"}],
            "description": "ISO 8601, or epoch seconds or milliseconds. UTC unless it has a zone.",
        }
    ),
]
Name = Annotated[str, Field(min_length=1, max_length=MAX_ID_BYTES)]
Actions = Annotated[list[Name], Field(max_length=MAX_ACTIONS, fail_fast=True)]
Weight = Annotated[float, Field(strict=True, ge=-1e9, le=1e9, allow_inf_nan=False)]

_Text = Annotated[str, Field(max_length=MAX_TEXT_LENGTH)]
_Number = (
    Annotated[StrictInt, Field(ge=-(2**63), lt=2**63)]
    | Annotated[float, Field(strict=True, allow_inf_nan=False)]
)
Scalar = _Text | StrictBool | _Number
Value = Annotated[
    Scalar
    | Annotated[list[Scalar], Field(max_length=MAX_LIST_LENGTH, fail_fast=True)]
    | Annotated[list[_Number], Field(max_length=MAX_VECTOR_LENGTH, fail_fast=True)],
    _set_union_message(
        f"A value is text of up to {MAX_TEXT_LENGTH:,} characters, a finite number, true or false,"
        f" a list of up to {MAX_LIST_LENGTH:,} of these, or up to {MAX_VECTOR_LENGTH:,} numbers"
    ),
]
Features = Annotated[dict[Name, Value | None], Field(max_length=MAX_FEATURES)]

_FORBID_EXTRA = ConfigDict(extra="forbid")

_Operand = Annotated[
    Scalar,
    _set_union_message(
        "Expected text, a finite number, true or false, or an object of operators:"
        " in, not_in, lt, lte, gt, gte"
    ),
]
_Operands = Annotated[list[_Operand], Field(max_length=MAX_CANDIDATES, fail_fast=True)]
_Bound = Annotated[_Text | _Number, _set_union_message("A bound is a number or an ISO 8601 time")]
Condition = TypedDict(
    "Condition",
    {
        "in": _Operands,
        "not_in": _Operands,
        "lt": _Bound,
        "lte": _Bound,
        "gt": _Bound,
        "gte": _Bound,
    },
    total=False,
)
with_config(_FORBID_EXTRA)(Condition)
_CONDITION_ADAPTER: TypeAdapter[Condition] = TypeAdapter(Annotated[Condition, Field(min_length=1)])
_OPERAND_ADAPTER: TypeAdapter[Scalar] = TypeAdapter(_Operand)


def _validate_condition(value: object, _: ValidatorFunctionWrapHandler) -> Scalar | Condition:
    """Choose the union's member by type, so that an error's path has no member name in it."""
    adapter = _CONDITION_ADAPTER if isinstance(value, dict) else _OPERAND_ADAPTER
    return adapter.validate_python(value)


@with_config(_FORBID_EXTRA)
class PastEvent(TypedDict):
    item_id: Id
    timestamp: Time
    actions: Actions
    request_id: NotRequired[RequestId]


class Exclusion(BaseModel):
    model_config = _FORBID_EXTRA

    seen: StrictBool | None = Field(
        default=None,
        description="Exclude the items that the user acted on. The default is true on"
        " /v1/recommend and false on /v1/rank.",
    )
    actions: Actions = Field(default=[], description="Exclude the items that got these actions.")
    item_ids: list[Id] = Field(default=[], max_length=MAX_CANDIDATES, fail_fast=True)


class ScoringRequest(BaseModel):
    """The fields that /v1/rank and /v1/recommend share."""

    user_id: (
        Annotated[Id, AfterValidator(lambda text: None if is_placeholder_id(text) else text)] | None
    ) = None
    top_k: StrictInt | None = Field(default=None, ge=1, description="How many items to return.")
    weights: dict[Name, Weight] | None = Field(
        default=None,
        min_length=1,
        description="Each task's weight. The default is the first task alone.",
    )
    context: Features | None = None
    history: (
        Annotated[list[PastEvent], Field(max_length=MAX_INLINE_EVENTS, fail_fast=True)] | None
    ) = Field(default=None, description="Replaces the stored history.")
    at: Time | None = Field(
        default=None, description="Rank with the events strictly before this time."
    )
    filter: dict[Name, Annotated[Scalar | Condition, WrapValidator(_validate_condition)]] | None = (
        Field(
            default=None,
            max_length=MAX_FILTER_FEATURES,
            description="For each item feature, a value to equal or an object of operators.",
        )
    )
    exclude: Exclusion | None = None
    max_per: dict[Name, Annotated[StrictInt, Field(ge=1)]] | None = Field(
        default=None,
        max_length=MAX_LIMITED_FEATURES,
        description="For each item feature, how many returned items may share a value.",
    )
    explain: StrictBool = Field(
        default=False, description="Add the events and features that moved each score most."
    )


class RankRequest(ScoringRequest):
    model_config = _build_request_config(
        user_id="u1", candidates=["a", "b"], top_k=10, context={"tab": "1"}
    )

    candidates: list[Id] = Field(max_length=MAX_CANDIDATES, fail_fast=True)


class RecommendRequest(ScoringRequest):
    model_config = _build_request_config(user_id="u1", top_k=20, exclude={"item_ids": ["b"]})

    top_k: Annotated[StrictInt | None, AfterValidator(lambda count: count or 20)] = Field(
        default=20, description="How many items to return.", ge=1, le=MAX_CANDIDATES
    )
    related_to: list[Id] | None = Field(
        default=None,
        max_length=MAX_RELATED_ITEMS,
        fail_fast=True,
        description="The item of an item page, or the items of a basket. They are never returned.",
    )


@with_config(_FORBID_EXTRA)
class NewEvent(TypedDict):
    """Needs a timestamp or a request_id, which make a retry idempotent."""

    user_id: WrittenId
    item_id: WrittenId
    actions: Actions
    timestamp: NotRequired[Time | None]
    request_id: NotRequired[RequestId]
    context: NotRequired[Features | None]
    value: NotRequired[Annotated[Weight, Field(ge=-1e15, le=1e15)] | None]


class EventsWrite(BaseModel):
    model_config = _build_request_config(
        events=[{"user_id": "u1", "item_id": "a", "actions": ["click"], "request_id": "r1"}]
    )

    events: list[NewEvent] = Field(max_length=MAX_WRITE_ROWS, fail_fast=True)


@with_config(_FORBID_EXTRA)
class NewItem(TypedDict):
    item_id: WrittenId
    features: Features


class ItemsWrite(BaseModel):
    model_config = _build_request_config(
        items=[{"item_id": "a", "features": {"genres": ["drama"], "year": 99}}]
    )

    items: list[NewItem] = Field(max_length=MAX_WRITE_ROWS, fail_fast=True)


class UserWrite(BaseModel):
    model_config = _build_request_config(features={"country": "NZ"})

    features: Features


class UserMerge(BaseModel):
    model_config = _build_request_config(source_user_id="visitor-1", target_user_id="u1")

    source_user_id: WrittenId
    target_user_id: WrittenId


# Responses. pydantic names an OpenAPI schema after `__qualname__`, and generated clients depend on
# those names, so a class whose schema has another name sets it.


class EventContribution(BaseModel):
    item_id: str
    timestamp: str
    actions: list[str]
    contribution: float = Field(description="The score, minus the score without this event.")


class FeatureContribution(BaseModel):
    group: Literal["item", "user", "context"]
    name: str
    value: Any
    contribution: float = Field(description="The score, minus the score without this feature.")


class Explanation(BaseModel):
    sources: list[str] = Field(description="What retrieved the item. Empty on /v1/rank.")
    events: list[EventContribution]
    features: list[FeatureContribution]


class RankedItem(BaseModel):
    item_id: str
    score: float = Field(description="The sort key: on /v1/rank, the weighted sum of `scores`.")
    scores: dict[str, float]
    known: bool = Field(description="Whether this item occurred in training.")
    explanation: Explanation | None = Field(
        default=None, description="With `explain`, on the first 20 items."
    )


class RankResponse(BaseModel):
    __qualname__ = "RankReply"
    model_config = ConfigDict(title=__qualname__)

    request_id: str
    model: str | None = Field(description="null until a model is live.")
    version: str | None
    history_length: int = Field(description="The number of events used.")
    items: list[RankedItem]


class WriteResponse(BaseModel):
    __qualname__ = "Written"
    model_config = ConfigDict(title=__qualname__)

    accepted: int


class StoredEvent(BaseModel):
    """A row as it was sent. Feedback on an earlier event is a separate row."""

    __qualname__ = "HeldEvent"
    model_config = ConfigDict(title=__qualname__)

    timestamp: str
    item_id: str
    actions: list[str]
    request_id: str | None = None
    context: dict[str, Any] | None = None
    value: float | None = None


class UserResponse(BaseModel):
    __qualname__ = "UserReply"
    model_config = ConfigDict(title=__qualname__)

    user_id: str
    erased: bool
    features: dict[str, Any]
    events: list[StoredEvent]
    rankings: list[dict[str, Any]] = Field(description="This user's entries in the ranking log.")
    next_cursor: str | None = Field(description="null on the last page.")


class ItemResponse(BaseModel):
    item_id: str
    features: dict[str, Any]


class ItemsResponse(BaseModel):
    items: list[ItemResponse]
    next_cursor: str | None = Field(description="null on the last page.")


class ModelInfo(BaseModel):
    name: str
    version: str
    default: bool = Field(description="Whether this model serves /v1/rank.")
    model: str
    tasks: list[str]
    actions: list[str]
    features: dict[str, list[str]]
    engine: str
    precision: str
    architecture: dict[str, Any]
    created: str
    trained_through: str
    test: dict[str, Any] | None = Field(description="Offline metrics by task; null after a refit.")


class ModelsResponse(BaseModel):
    __qualname__ = "ModelsReply"
    model_config = ConfigDict(title=__qualname__)

    models: list[ModelInfo]


class ErrorDetail(BaseModel):
    __qualname__ = "Problem"
    model_config = ConfigDict(title=__qualname__)

    message: str
    field: str | None = Field(description="The path of the invalid field: events.3.actions")
    request_id: str


class ErrorResponse(BaseModel):
    __qualname__ = "ErrorReply"
    model_config = ConfigDict(title=__qualname__)

    error: ErrorDetail
