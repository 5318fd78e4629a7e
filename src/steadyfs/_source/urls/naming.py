"""Which parts of a URL and of its storage options pick the content. Only those belong in an entry's name."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class _Signature(NamedTuple):
    """The query parameters of one way to sign a URL."""

    required: frozenset[str]  # all must be there, as a lone `Expires` or `sig` may mean anything
    optional: frozenset[str]


def _signature(required: str, optional: str) -> _Signature:
    return _Signature(frozenset(required.split()), frozenset(optional.split()))


_SIGNATURES = (
    # S3, versions 4 and 2
    _signature(
        "X-Amz-Signature X-Amz-Credential",
        "X-Amz-Algorithm X-Amz-Date X-Amz-Expires X-Amz-SignedHeaders X-Amz-Security-Token X-Amz-Region-Set",
    ),
    _signature("Signature AWSAccessKeyId", "Expires x-amz-security-token"),
    # Google Cloud Storage, versions 4 and 2
    _signature(
        "X-Goog-Signature X-Goog-Credential", "X-Goog-Algorithm X-Goog-Date X-Goog-Expires X-Goog-SignedHeaders"
    ),
    _signature("Signature GoogleAccessId", "Expires"),
    # CloudFront
    _signature("Signature Key-Pair-Id", "Expires Policy"),
    # Azure
    _signature("sig sv", "sp st se sr si sip spr ss srt sdd ses skoid sktid skt ske sks skv saoid suoid scid"),
)

#: They say how the bytes travel. An option that is not known may pick the content.
_TRANSPORT = frozenset().union(
    ["ssl", "ssl_context", "verify", "verify_ssl", "connector", "trace_configs", "loop"],
    ["proxy", "proxy_auth", "proxy_headers", "trust_env"],
    ["timeout", "connect_timeout", "read_timeout", "retries", "retry_wait", "retry_statuses", "retry_exceptions"],
    ["block_size", "read_bufsize", "cache_type", "cache_options", "use_listings_cache", "skip_instance_cache"],
)
_SSH_LOGIN = frozenset(["password", "passphrase", "pkey", "key_filename", "allow_agent", "look_for_keys"])
_AZURE_LOGIN = frozenset(["account_key", "sas_token", "credential", "client_secret"])
#: They only prove who asks. Elsewhere, as with an HTTP header, a token may also say whose files are meant.
_PROOFS = {
    "sftp": _SSH_LOGIN,
    "ssh": _SSH_LOGIN,
    "ftp": frozenset(["password"]),
    "smb": frozenset(["password"]),
    "gs": frozenset(["token"]),
    "gcs": frozenset(["token"]),
    "hf": frozenset(["token"]),
    "az": _AZURE_LOGIN,
    "abfs": _AZURE_LOGIN,
}


def without_signature(url: str) -> str:
    if "?" not in url or not url.startswith(("http://", "https://")):
        return url
    address, _, query = url.partition("?")
    pairs = query.split("&")
    given = {pair.partition("=")[0] for pair in pairs}
    for signature in _SIGNATURES:
        if signature.required <= given:
            signing = signature.required | signature.optional
            kept = "&".join(pair for pair in pairs if pair.partition("=")[0] not in signing)
            return f"{address}?{kept}" if kept else address
    return url


def content_options(protocol: str, options: Mapping[str, Any]) -> dict[str, Any]:
    proofs = _PROOFS.get(protocol, frozenset())
    kept = {name: value for name, value in options.items() if name not in _TRANSPORT and name not in proofs}
    for nested in ("client_kwargs", protocol):
        if isinstance(kept.get(nested), Mapping):
            kept[nested] = content_options(protocol, kept[nested])
            if not kept[nested]:
                del kept[nested]
    return kept
