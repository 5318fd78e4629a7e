"""Credentials for S3 that run out during a job, or fail to come."""

from typing import Any

#: Seconds to wait before each further run of a `credential_process` that has failed.
PAUSES = (0.1, 0.5)
_REJECTED = frozenset(
    ["ExpiredToken", "InvalidToken", "TokenRefreshRequired", "InvalidAccessKeyId", "SignatureDoesNotMatch"]
)


def were_rejected(error: Exception) -> bool:
    return code_of(error) in _REJECTED


def code_of(error: Exception) -> str:
    """S3's word for what went wrong. s3fs raises an OSError whose cause has it."""
    response = getattr(error.__cause__, "response", None) or {}
    return str(response.get("Error", {}).get("Code", ""))


async def are_renewed(fs: Any) -> bool:
    """Whether a new client would find other credentials. botocore reads a file or the environment only once."""
    if fs.anon or fs.key or fs.client_kwargs.get("aws_access_key_id"):
        return False
    new_session = type(fs.session)(**fs.kwargs)
    return bool(await _found_by(new_session) != await _found_by(fs.session))


async def _found_by(session: Any) -> Any:
    credentials = await session.get_credentials()
    return credentials and await credentials.get_frozen_credentials()
