"""Removes the secrets of the open rigs from messages and exceptions."""

import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from urllib.parse import quote, unquote

from labrig.drivers.rig.redaction import HIDDEN, redact_url

MIN_SECRET_LENGTH = 3
MIN_SUBSTRING_LENGTH = 8  # A shorter secret is replaced only as a whole word.
_URL_IN_TEXT = re.compile(r"\b[a-z][a-z\d+.-]{0,31}://\S*[^\s.,;:)'\"]", re.I)
_URL_WITHOUT_CREDENTIALS = re.compile(r"[^:]+://([\w.-]*|\[[\da-fA-F:]+\])(:\d+)?(/[^@?]*)?")
# The parts of a secret that a driver may quote on their own.
_FRAGMENT_PATTERNS = (
    re.compile(r"(?<=:)(?!//)(\S+)@"),  # The password in user:password@host.
    re.compile(r"=[\"']?([^\s&;\"']+)"),  # The value in key=value.
    re.compile(r"(?<![^\s/])(?=[\w-]*[\dA-Z])([\w-]{8,})(?![^\s/?])"),  # A token, as a word or a URL's path segment.
)
_MESSAGE_ATTRIBUTES = ("strerror", "filename", "filename2", "msg")  # Built-in exceptions format these, not `args`.

_registered_secrets: dict[object, Collection[str]] = {}


class ScrubbedError(Exception):
    """Replaces an exception whose message holds a secret and cannot be edited."""


@contextmanager
def register_secrets(secrets: Collection[str]) -> Iterator[None]:
    """Make `scrub_text` and `scrub_exception` remove `secrets`, for the duration of the block."""
    registration = object()
    _registered_secrets[registration] = _expand_secrets(secrets)
    try:
        yield
    finally:
        del _registered_secrets[registration]


def scrub_text(text: str) -> str:
    """Replace each registered secret, and reduce any other URL with credentials or a query to its host."""
    for secret in sorted({*secrets for secrets in list(_registered_secrets.values())}, key=len, reverse=True):
        if len(secret) >= MIN_SUBSTRING_LENGTH:
            text = text.replace(secret, HIDDEN)
        else:
            text = re.sub(rf"(?<![^\W_]){re.escape(secret)}(?![^\W_])", HIDDEN, text)
    return _URL_IN_TEXT.sub(_scrub_url, text)


def scrub_exception(error: BaseException) -> BaseException:
    """Scrub `error` and its chain in place. Returns `error`, or a ScrubbedError if its message cannot be edited.

    The notes of `error` itself are kept, since they hold the command that resumes the session.
    """
    visited: dict[int, BaseException] = {}

    def scrub_link(link: BaseException) -> BaseException:
        if id(link) in visited:
            return visited[id(link)]
        scrubbed = visited[id(link)] = _scrub_message(link)
        members = link.exceptions if isinstance(link, BaseExceptionGroup) else ()
        if [member for member in members if scrub_link(member) is not member]:
            scrubbed = visited[id(link)] = _create_replacement(link)
        if notes := getattr(link, "__notes__", None):
            scrubbed.__notes__ = notes if link is error else [scrub_text(str(note)) for note in notes]
        suppresses_context = link.__suppress_context__  # Assigning __cause__ sets it.
        scrubbed.__cause__ = None if link.__cause__ is None else scrub_link(link.__cause__)
        scrubbed.__context__ = None if link.__context__ is None else scrub_link(link.__context__)
        scrubbed.__suppress_context__ = suppresses_context
        return scrubbed

    return scrub_link(error)


@contextmanager
def scrub_raised_errors() -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        raise_if_replaced(error)
        raise


def raise_if_replaced(error: BaseException) -> None:
    """Scrub an exception that is propagating. If that needs a ScrubbedError, raise it."""
    if (scrubbed := scrub_exception(error)) is not error:
        raise scrubbed from scrubbed.__cause__


def _scrub_url(match: re.Match[str]) -> str:
    return match[0] if _URL_WITHOUT_CREDENTIALS.fullmatch(match[0]) else redact_url(match[0])


def _scrub_message(error: BaseException) -> BaseException:
    if _contains_secret(str(error)):
        error.args = tuple(scrub_text(str(arg)) if _contains_secret(str(arg)) else arg for arg in error.args)
        for name in _MESSAGE_ATTRIBUTES:
            if _contains_secret(text := str(getattr(error, name, ""))):
                with suppress(AttributeError):
                    setattr(error, name, scrub_text(text))
    return _create_replacement(error) if _contains_secret(str(error)) else error


def _create_replacement(error: BaseException) -> ScrubbedError:
    return ScrubbedError(f"{type(error).__name__}: {scrub_text(str(error))}").with_traceback(error.__traceback__)


def _contains_secret(text: str) -> bool:
    return scrub_text(text) != text


def _expand_secrets(secrets: Iterable[str]) -> set[str]:
    """Add each secret's fragments, and the forms that percent-encoding and repr give them."""
    fragments = {*secrets, *(*pattern.findall(secret) for secret in secrets for pattern in _FRAGMENT_PATTERNS)}
    forms = {*(text, unquote(text), quote(text, safe=""), repr(text)[1:-1]) for text in fragments}
    return {form for form in forms if len(form.strip()) >= MIN_SECRET_LENGTH and form not in HIDDEN}
