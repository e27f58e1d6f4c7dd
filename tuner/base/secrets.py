"""Secrets in a server's command line and environment. Only the server, and its client, see them.

In a config, the name of an environment variable stands where a secret was.
"""

import os
import re
import shlex
from collections.abc import Iterator, Mapping, MutableMapping
from itertools import count

from servetune.tuner.base.urls import MASK, secrets_of, with_urls_redacted

WORDS_KEYS = ("backend.command", "backend.flags")

_PREFIX = "SERVETUNE_SECRET_"
_STAND_IN = re.compile(rf"\$({_PREFIX}[A-Z0-9_]+)")
_SECRET_NAME = re.compile(
    r"(^|_)(API_?KEYS?|KEY|TOKEN|SECRET|PASSWORD|PASSWD|PASSPHRASE|CREDENTIALS?|AUTH|AUTHORIZATION)$|^PGPASSWORD$"
)
_OF_A_VOCABULARY = re.compile(r"(^|_)(BOS|EOS|PAD|UNK|MASK|START|END|STOP|PER|FIRST|NEXT|IMAGE)_TOKEN$")
_NAMED_VALUE = re.compile(r"(--?\w[\w.-]*|[A-Za-z_]\w*)=(.*)", re.DOTALL)
_JSON_MEMBER = re.compile(r"""["']([\w.-]+)["']\s*:\s*["']([^"']+)["']""")
_BY_ITS_LOOK = re.compile(r"(?<![\w/-])(?:hf_[A-Za-z0-9]{30,}|sk-[\w-]{16,})|(?<=Bearer )[^\s\"']+")
_IN_A_MESSAGE = re.compile(
    r"""(--\w[\w.-]*)([= ]+["']?)(?!-)([^\s"']+)|\b([A-Z][A-Z0-9_]*)(=["']?)([^\s"']+)"""
)
# Masking a shorter value, such as `true` or `root`, would garble the text around it.
_SHORTEST, _SHORTEST_OF_OURS = 6, 4


def is_secret_name(name: str) -> bool:
    plain = _plain(name)
    return bool(_SECRET_NAME.search(plain)) and not _OF_A_VOCABULARY.search(plain)


def holds_a_secret(value: str) -> bool:
    """As a URL, a JSON object or a header may."""
    return any(_secrets_inside(value))


def concealed(text: str, variables: MutableMapping[str, str]) -> str:
    """`text` is a shell's words. Its secrets move to `variables`. Without any, it is returned as it is."""
    try:
        words = shlex.split(text)
    except ValueError:  # the config refuses it
        return text
    flag, shown, is_flags = "", [], text.lstrip().startswith("-")
    for word in words:
        named = _NAMED_VALUE.fullmatch(word)
        if word.startswith("-") and not named:
            flag = word
            shown.append(word)
            continue
        follows_a_secrets_flag = is_secret_name(flag) and not word.startswith("-")
        shown.append(_concealed_word(word, flag, follows_a_secrets_flag, variables))
        if not (is_flags and follows_a_secrets_flag):  # among flags, --api-key may have several values
            flag = ""
    return text if shown == words else shlex.join(shown)


def concealed_value(name: str, value: str, variables: MutableMapping[str, str]) -> str:
    """Of one flag or variable."""
    return _concealed_word(value, name, is_secret_name(name), variables)


def _concealed_word(word: str, flag: str, is_secret: bool, variables: MutableMapping[str, str]) -> str:
    if not is_secret and (named := _NAMED_VALUE.fullmatch(word)):
        name, value = named.groups()
        return f"{name}={_concealed_word(value, name, is_secret_name(name), variables)}"
    is_a_reference = _STAND_IN.fullmatch(word) or "${" in word  # Hydra resolves the second later
    if not word or is_a_reference or not (is_secret or holds_a_secret(word)):
        return word
    return "$" + keep_in(variables, _PREFIX + (_plain(flag) or "WORD"), word)


def keep_in(variables: MutableMapping[str, str], name: str, secret: str) -> str:
    """Returns the name that it got, which has a number if `name` holds something else."""
    names = (name if number == 1 else f"{name}_{number}" for number in count(1))
    return next(each for each in names if variables.setdefault(each, secret) == secret)


def stand_ins(text: str) -> list[str]:
    return _STAND_IN.findall(text)


def revealed(word: str) -> str:
    return _STAND_IN.sub(lambda found: os.environ[found[1]], word)


def as_shell_word(word: str) -> str:
    """Quoted for a script, which reads a stand-in from its own environment."""
    parts = _STAND_IN.split(word)
    quoted = (f'"${part}"' if index % 2 else part and shlex.quote(part) for index, part in enumerate(parts))
    return "".join(quoted) or "''"


def known_secrets(variables: Mapping[str, str]) -> list[str]:
    """The longest first, so that masking one leaves no part of another."""
    found: set[str] = set()
    for name, value in variables.items():
        is_whole = name.startswith(_PREFIX) or is_secret_name(name)
        shortest = _SHORTEST_OF_OURS if name.startswith("SERVETUNE_") else _SHORTEST
        secrets = [*_secrets_inside(value), *([value.strip()] if is_whole else [])]
        found.update(secret for secret in secrets if len(secret) >= shortest)
    return sorted(found, key=len, reverse=True)


def masked(text: str, secrets: list[str] | None = None) -> str:
    """A message or a line of a log. By default, `secrets` are those of this process's environment."""
    for secret in known_secrets(os.environ) if secrets is None else secrets:
        text = text.replace(secret, MASK)

    def mask(found: re.Match[str]) -> str:
        name, between, value = found.groups()[:3] if found[1] else found.groups()[3:]
        return f"{name}{between}{MASK}" if is_secret_name(name) and not value.startswith("$") else found[0]

    return with_urls_redacted(_BY_ITS_LOOK.sub(MASK, _IN_A_MESSAGE.sub(mask, text)))


def _secrets_inside(value: str) -> Iterator[str]:
    for url in re.findall(r"[\w+.-]+://[^\s\"']+", value):
        yield from secrets_of(url)
    yield from (secret for name, secret in _JSON_MEMBER.findall(value) if is_secret_name(name))
    yield from _BY_ITS_LOOK.findall(value)


def _plain(name: str) -> str:
    return re.sub(r"[^A-Z0-9]+", "_", name.upper()).strip("_")
