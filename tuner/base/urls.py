"""URLs that may hold credentials. Only the code that connects sees those."""

import re
from urllib.parse import unquote, urlsplit

from servetune.runtime.base.errors import BadInput

URL_KEYS = ("search.storage", "tracking.uri", "cluster.address")

MASK = "***"
# The last @ ends the credentials, so a password that holds an unescaped one is hidden whole.
_USER_INFO = re.compile(r"^((?:[\w+.-]+:/+)?)(.*)@", re.DOTALL)
_SECRET_OPTION = re.compile(r"((?:pass|pwd|token|secret|key|sig|auth)\w*=)([^&]*)", re.IGNORECASE)
_SEVERAL_HOSTS = re.compile(r"[^/]*//[^/?]*,")


def redacted(url: str) -> str:
    return _SECRET_OPTION.sub(rf"\1{MASK}", _USER_INFO.sub(rf"\1{MASK}@", url))


def with_urls_redacted(text: str) -> str:
    return re.sub(r"[\w+.-]+://\S+", lambda url: redacted(url[0]), text)


def secrets_of(url: str) -> set[str]:
    """In each form that a library may quote."""
    match = _USER_INFO.match(url)
    user_info = match[2] if match else ""
    secrets = [user_info, user_info.partition(":")[2], *(value for _, value in _SECRET_OPTION.findall(url))]
    return {*secrets, *map(unquote, secrets)} - {"", MASK}


def scrubbed(message: object, url: str) -> str:
    """A library's message on one line, without the secrets of `url`."""
    text = str(message)
    for secret in sorted(secrets_of(url), key=len, reverse=True):
        text = text.replace(secret, MASK)
    return " ".join(text.split())


def check_url(key: str, url: object) -> None:
    """A library would take part of a badly escaped password for the host, and print it."""
    if not (isinstance(url, str) and "://" in url):
        return
    if url.startswith("postgres") and _SEVERAL_HOSTS.match(redacted(url)):
        raise BadInput(
            f"{key}: {redacted(url)} lists several hosts. Write them as "
            "postgresql://USER@/DATABASE?host=HOST:PORT&host=HOST:PORT."
        )
    try:
        parts = urlsplit(url)
        sound = url.count("@") == parts.netloc.count("@") <= 1 and parts.port != 0
    except ValueError:
        sound = False
    if not sound:
        raise BadInput(
            f"{key}: {redacted(url)} cannot be read. Check its port, and percent-encode any of @ / ? # [ ] "
            "in its password."
        )
