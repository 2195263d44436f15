"""URLs among the settings, and the credentials that one may spell out."""

import re
from urllib.parse import unquote

_URL = re.compile(r"[A-Za-z][\w+.:-]*://")
# A password may hold a slash, as AWS's keys do. A port does not count as one.
_LOGIN = re.compile(r"(?<=://)(?:[^/?]*|[^/:@]+:(?!\d*[/?])[^@]*)@")
_REFERENCE = re.compile(r"\$\{[^}]*\}")
QUERY_LEFT_OUT = "query-not-stored"
_SHORTEST = 4  # a shorter secret turns up in other text by chance


def is_url(text: str) -> bool:
    return bool(_URL.match(text))


def without_credentials(text: str) -> str:
    """A URL as it may be shown and stored. Any other text comes back as it is, and so does `${oc.env:NAME}`."""
    if not is_url(text):
        return text
    text = _LOGIN.sub(lambda login: "" if _is_secret(login[0], text) else login[0], text)
    if not is_web_address(text):  # elsewhere, a question mark belongs to a glob
        return text
    address, _, query = text.partition("?")
    kept = "&".join(part for part in query.split("&") if _REFERENCE.fullmatch(part.split("=", 1)[-1]))
    return f"{address}?{kept}" if kept else address


def as_stored(text: str) -> str:
    """For a config. A query may choose the file, so an address that has lost one is marked, and then refused."""
    shown = without_credentials(text)
    query = shown.partition("?")[2]
    if not is_url(text) or not is_web_address(text) or query == text.partition("?")[2]:
        return shown
    return f"{shown}{'&' if query else '?'}{QUERY_LEFT_OUT}"


def scrubbed(message: str, url: str) -> str:
    """A library's message, which may quote the URL or any part of it."""
    logins = [login[:-1] for login in _LOGIN.findall(url) if _is_secret(login, url)]
    query = url.partition("?")[2] if is_web_address(url) else ""
    secrets = {*logins, query, *(part for login in logins for part in re.split("[:/]", login))}
    secrets |= {login.partition(":")[2] for login in logins}
    secrets |= {part.partition("=")[2] for part in query.split("&")}
    message = message.replace(url, without_credentials(url))
    for secret in sorted(secrets | set(map(unquote, secrets)), key=len, reverse=True):
        if len(secret) >= _SHORTEST:
            message = message.replace(secret, "***")
    return message


def is_web_address(url: str) -> bool:
    return bool(re.search(r"(^|::)https?://", url, re.IGNORECASE))


def _is_secret(login: str, url: str) -> bool:
    """A name alone is a user or one of Azure's containers, except on the web, where it is a token."""
    if login.endswith("}@"):
        return False
    return ":" in _REFERENCE.sub("", login) or is_web_address(url)
