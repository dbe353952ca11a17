"""Typed synchronous and asynchronous clients for the /v1 API."""

from ccformer.client.client import AsyncClient, Client, Event
from ccformer.client.errors import ApiError, ClientError, TransportError

__all__ = ["ApiError", "AsyncClient", "Client", "ClientError", "Event", "TransportError"]
