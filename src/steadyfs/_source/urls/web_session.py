"""How a request reaches an HTTP server: with its URL as it was given, and through the proxy that is set for it."""

import functools
import re
import urllib.request
from typing import Any
from urllib.parse import quote

import aiohttp
from yarl import URL

_PARTS = re.compile(r"(?P<origin>[^:]+://[^/?#]*)(?P<path_and_query>[^#]*)")
#: By RFC 3986, in a path or a query. That includes a percent sign that starts no escape.
_ILLEGAL = re.compile(r"[^A-Za-z0-9\-._~!$&'()*+,;=:@/?%]+|%(?![0-9A-Fa-f]{2})")


def as_given(url: str) -> URL:
    """aiohttp would decode the escapes that it finds needless, and so break a signature."""
    parts = _PARTS.match(url)
    if parts is None:
        raise aiohttp.InvalidURL(url)
    return URL(_encode_origin(parts["origin"]) + _quote_illegal(parts["path_and_query"]), encoded=True)


async def open_session(**options: Any) -> aiohttp.ClientSession:
    """With no limit on connections: a wait in aiohttp's own queue would look like a silent server."""
    connector = options.pop("connector", None) or aiohttp.TCPConnector(limit=0)
    middlewares = [_quote_redirect, *options.pop("middlewares", ())]
    proxies = urllib.request.getproxies()
    if proxies.keys() & {"http", "https"} and "trust_env" not in options:
        middlewares.append(_Proxies(proxies))
    options.setdefault("requote_redirect_url", False)
    return aiohttp.ClientSession(connector=connector, middlewares=middlewares, **options)


class _Proxies:
    """aiohttp's own `trust_env` would use two more threads for each request, and send the logins in ~/.netrc."""

    def __init__(self, by_scheme: dict[str, str]) -> None:
        self._by_scheme = by_scheme
        self._is_exempt = functools.lru_cache(urllib.request.proxy_bypass)

    async def __call__(self, request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType) -> aiohttp.ClientResponse:
        url = request.url
        proxy = self._by_scheme.get(url.scheme)
        if proxy and request.proxy is None and not self._is_exempt(f"{url.raw_host}:{url.port}"):
            request.update_proxy(URL(proxy if "://" in proxy else f"http://{proxy}"), None, None)
        return await send(request)


async def _quote_redirect(request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType) -> aiohttp.ClientResponse:
    """A server may redirect to a URL with a space in it."""
    if _ILLEGAL.search(request.url.raw_path_qs):
        request.url = as_given(str(request.url))
    return await send(request)


@functools.lru_cache
def _encode_origin(origin: str) -> str:
    return str(URL(origin))


def _quote_illegal(text: str) -> str:
    return _ILLEGAL.sub(lambda found: quote(found[0], errors="surrogateescape"), text)
