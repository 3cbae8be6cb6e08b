"""Turns a store's errors into ones that name the cause and hold no secret."""

import os
import re

from obstore import exceptions
from obstore.store import AzureStore, ObjectStore, S3Store

from aioloader.datasets._outages import Unavailable, may_pass

STORE_ERRORS = (exceptions.BaseError, OSError)
NO_CREDENTIALS = (
    "no AWS credentials were found. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or use a "
    "profile in ~/.aws, which needs aioloader's [aws] extra. For a public bucket, set "
    "AWS_SKIP_SIGNATURE=true"
)

_SECRET_NAME = re.compile("secret|token$|key$|key_id$|password|sas", re.IGNORECASE)
_CLOUD_VARIABLES = ("AWS_", "AZURE_", "GOOGLE_")
_SHORTEST_SECRET = 8
"""Blanking a stand-in such as "test" would only garble the message."""
_METADATA_SERVICE = re.compile(r"://[^/\s]+/latest/(api/token|meta-data/iam/)")
_WRONG_REGION = re.compile(
    "configured region|PermanentRedirect|AuthorizationHeaderMalformed|IllegalLocationConstraint"
)
_REFUSALS = (exceptions.PermissionDeniedError, exceptions.UnauthenticatedError, PermissionError)
_NO_REPLY = re.compile(
    "HTTP error: |error sending request|body error|error decoding response body"
    "|Could not connect to|timeout on endpoint|Connection was closed|from response stream"
)
"""How obstore, and on the second line botocore, word a request that got no whole reply."""


def name_of(store: ObjectStore) -> str:
    if isinstance(store, AzureStore) and "account_name" not in store.config:
        # obstore's own repr panics where only the environment names the account.
        account = os.environ.get("AZURE_STORAGE_ACCOUNT_NAME")
        names = f'container_name="{store.config.get("container_name")}", account_name="{account}"'
        return f"AzureStore({names}" + (f', prefix="{store.prefix}")' if store.prefix else ")")
    return without_credentials(repr(store))


def without_credentials(text: str) -> str:
    text = re.sub(r"(?<=://)[^/\s]*:\S*@", "***@", text)
    text = re.sub(r"(?<=://)[^/\s]*@", "***@", text)
    text = re.sub(r"(/[^?\s]*\?)[^\s\")]*=[^\s\")]*", r"\1***", text)  # urllib3 shows only a path.
    return re.sub(r"(://[^?\s]*\?)[^\s\")]*", r"\1***", text)


def reason_of(error: Exception, store: ObjectStore | None) -> str:
    """obstore's message without its debug dump, a server's echo of the request, or secrets."""
    text = str(error).partition("\n\nDebug source")[0]
    head, *body = re.split(r"(?i)(?=<\?xml|<Error|<!doctype|<html)", text, maxsplit=1)
    text = " ".join([head, *re.findall("<(?:Code|Message)>([^<]*)<", "".join(body))])
    settings = [item for item in os.environ.items() if item[0].startswith(_CLOUD_VARIABLES)]
    for name, value in [*settings, *getattr(store, "config", {}).items()]:
        if _SECRET_NAME.search(name) and len(str(value)) >= _SHORTEST_SECRET:
            text = text.replace(str(value), "***")
    return " ".join(without_credentials(text).split())


def failure_of(start: str, status: int, reason: str) -> OSError:
    """The error for an HTTP status, or for 0 where there is none. `start` says what failed."""
    if status in (404, 410):
        return FileNotFoundError(f"{start}: it does not exist; check the name ({reason})")
    if status in (401, 403):
        return PermissionError(
            f"{start}: access was refused; check the credentials and what they allow ({reason})"
        )
    return OSError(f"{start}: {reason}")


def status_in(reason: str) -> int:
    """obstore gives a reply's status only in its message."""
    status = re.search(r"status code: (\d+)", reason)
    return int(status[1]) if status else 0


def explain(error: Exception, action: str, store: ObjectStore) -> OSError | Unavailable:
    """Raise the result outside the `except` block, so that `error` is not its context."""
    reason = reason_of(error, store)
    failure, status = _explained(error, reason, action, store), status_in(reason)
    if may_pass(status) if status else _NO_REPLY.search(reason):
        return Unavailable(failure, answered=bool(status))
    return failure


def _explained(error: Exception, reason: str, action: str, store: ObjectStore) -> OSError:
    start, status = f"cannot {action} {name_of(store)}", status_in(reason)
    if isinstance(store, S3Store):
        if NO_CREDENTIALS in reason:
            return PermissionError(f"{start}: {NO_CREDENTIALS}")
        if _METADATA_SERVICE.search(reason):
            return PermissionError(f"{start}: {NO_CREDENTIALS} ({reason})")
        if status == 301 or _WRONG_REGION.search(reason):
            return OSError(
                f"{start}: the bucket is in another region; set AWS_REGION to that one ({reason})"
            )
    if isinstance(error, FileNotFoundError | exceptions.NotFoundError):
        status = 404
    elif isinstance(error, _REFUSALS) or "ExpiredToken" in reason:
        status = 403
    if "Range request not supported" in reason:
        return OSError(f"{start}: the server ignores Range; give the file's URL, without store=")
    return failure_of(start, status, reason)
