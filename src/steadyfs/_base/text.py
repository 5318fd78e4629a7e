"""Making names safe to show: no credentials, no control characters."""

import re
from collections.abc import Iterator, Mapping
from urllib.parse import unquote

import humanfriendly

_URL = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]+://|(?:[a-z0-9]+::)+[a-z0-9]+://|steady::")
# Up to the last @ of the authority; a password pasted without escaping may also hold a slash.
_USER = re.compile(r"(?<=://)(?:[^/\s]*|[^/:@\s]*:(?!\d*/|:)[^@\s]*)@")
_QUERY = re.compile(r"(://[^?]*)\?\S*=\S*")
_WEB_QUERY = re.compile(r"(https?://[^?\s]*)\?\S+")
_HARMLESS_OPTIONS = {"endpoint_url", "host", "region_name", "username"}


def is_url(path: str) -> bool:
    return ":" in path and _URL.match(path) is not None


def redact(text: str) -> str:
    """Remove the user, password and query of each URL in `text`."""
    if "://" not in text:
        return text
    if text.startswith(("http://", "https://")) and "?" in text.partition(" ")[0]:
        text = text.partition("?")[0]  # a whole URL, whose query may hold spaces
    return _WEB_QUERY.sub(r"\1", _QUERY.sub(r"\1", _USER.sub("", text)))


def printable(text: object) -> str:
    """`text` without credentials in its URLs, and with what a terminal would act on, or fail to encode, escaped."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in redact(str(text)))


def scrub(text: str, url: str, options: Mapping[str, object]) -> str:
    """Remove from another library's message whatever it may have echoed of `url`'s and `options`' secrets."""
    secrets = [*_strings(options), *(user.rstrip("@").partition(":")[2] for user in _USER.findall(url))]
    secrets += [pair.rpartition("=")[2] for pair in url.partition("?")[2].split("&")]
    for secret in sorted({*secrets, *map(unquote, secrets)}, key=len, reverse=True):
        if len(secret) >= 4:
            text = text.replace(secret, "***")
    return printable(text)


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping):
        yield from _strings([item for key, item in value.items() if key not in _HARMLESS_OPTIONS])
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _strings(item)


def counted(number: float, singular: str, plural: str | None = None) -> str:
    """As in "1 file" and "1,200 files". `plural` is for a noun that does not just add an s."""
    whole = round(number)
    noun = singular if whole == 1 else plural or f"{singular}s"
    return f"{whole:,} {noun}"


def span(seconds: float) -> str:
    """A duration as the config file spells it."""
    if seconds == float("inf"):
        return "never"
    unit, length = ("h", 3600) if seconds >= 3600 else ("m", 60) if seconds >= 120 else ("s", 1)
    return f"{seconds / length:.3g}{unit}"


def size(count: float) -> str:
    return humanfriendly.format_size(int(count))
