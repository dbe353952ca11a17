"""The public import path of `UserError`."""

from ccformer.common.errors import UserError

__all__ = ["UserError"]
