"""The worker's side: an engine that forwards its batches to the device process."""

import logging
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from ccformer.common.errors import OverloadedError, UserError
from ccformer.features.arrays import Floats
from ccformer.features.encoder import EncodedHistory, EncodedRequest
from ccformer.runtime.artifacts.repository import Version
from ccformer.runtime.device.channel import Channel
from ccformer.runtime.engines.base import Engine, HistoryState

logger = logging.getLogger(__name__)


@dataclass
class RemoteState(HistoryState):
    key: bytes
    """Of the encoded history in the device process, which encodes it again if it was evicted."""

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.history)


class RemoteEngine(Engine[RemoteState]):
    """Encoding is deferred until scoring, so that a request makes one round trip."""

    max_batch_size = 32

    def __init__(self, version: Version, address: str) -> None:
        """Raise UserError if the device process cannot load `version`."""
        self.version, self._address = version, address
        self._channel: Channel | None = None
        self._connect()

    def clone(self) -> Self:
        return type(self)(self.version, self._address)

    def get_padded_length(self, event_count: int) -> int:
        return self._padded_lengths[event_count]

    def encode_histories(
        self, histories: Sequence[EncodedHistory], previous: Sequence[RemoteState | None]
    ) -> list[RemoteState]:
        keys = (state.key if state else secrets.token_bytes(16) for state in previous)
        return [*map(RemoteState, histories, keys)]

    def score_candidates(
        self, states: Sequence[RemoteState], requests: Sequence[EncodedRequest]
    ) -> list[Floats]:
        pairs = zip(states, requests, strict=True)
        arrays = (array for state, request in pairs for array in (*state.history, *request[1:]))
        try:
            channel = self._channel or self._connect()
            layout = _call(channel, ([state.key for state in states], channel.write_arrays(arrays)))
        except (OSError, EOFError) as error:
            self._channel = None
            raise OverloadedError("The device process is restarting; retry after 1 s") from error
        except UserError as error:  # From `_connect`, so the request itself is valid.
            logger.error("the device process failed to reload a version: %s", error)
            raise OverloadedError("The device failed to load the model; retry after 1 s") from error
        return [scores.copy() for scores in channel.view_arrays(layout)]

    def _connect(self) -> Channel:
        channel = Channel.connect(self._address)
        self._padded_lengths: list[int]
        self.config, self._padded_lengths = _call(channel, self.version.directory.absolute())
        self._channel = channel
        return channel


def _call(channel: Channel, message: object) -> Any:
    channel.connection.send(message)
    if isinstance(response := channel.connection.recv(), Exception):
        raise response
    return response
