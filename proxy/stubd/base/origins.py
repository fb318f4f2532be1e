"""A web origin: the scheme, host and port by which a browser names a site."""

import re

_ORIGIN = re.compile(r"([a-z][a-z0-9+.-]*)://([a-z0-9._-]+|\[[0-9a-f:.]+\])(?::(\d{1,5}))?/?")
_DEFAULT_PORTS = {"http": "80", "https": "443"}


def normal_origin(text: str) -> str | None:
    """The origin as a browser spells it, or None if the text is not an origin."""
    if (found := _ORIGIN.fullmatch(text.lower())) is None:
        return None
    scheme, host, port = found.groups()
    return f"{scheme}://{host}" + ("" if port in (None, _DEFAULT_PORTS.get(scheme)) else f":{port}")
