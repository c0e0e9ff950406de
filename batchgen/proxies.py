"""Reads the usual proxy variables for aiohttp.

Its own `trust_env` reads them again for each request, and also sends the logins in ~/.netrc.
"""

import urllib.request
from urllib.parse import urlsplit

_LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")


def proxy_for(url: str) -> str | None:
    address = urlsplit(url)
    is_here = address.scheme == "http" and address.hostname in _LOOPBACK_HOSTS
    proxy = urllib.request.getproxies().get(address.scheme)
    if not proxy or is_here or urllib.request.proxy_bypass(address.netloc):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"
