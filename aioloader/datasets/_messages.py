"""Turns a store's errors into ones that name the cause and hold no secret."""

import os
import re

from obstore import exceptions
from obstore.store import ObjectStore, S3Store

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


def name_of(store: ObjectStore) -> str:
    return without_credentials(repr(store))


def without_credentials(text: str) -> str:
    text = re.sub(r"(?<=://)[^/\s]*:\S*@", "***@", text)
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


def explain(error: Exception, action: str, store: ObjectStore) -> OSError:
    """Raise the result outside the `except` block, so that `error` is not its context."""
    reason = reason_of(error, store)
    # A failed listing has no exception class of its own, only the status in its text.
    status = re.search(r"status code: (\d+)", reason)
    code = status[1] if status else None
    refused = exceptions.PermissionDeniedError | exceptions.UnauthenticatedError | PermissionError
    start = f"cannot {action} {name_of(store)}"
    if isinstance(store, S3Store):
        if NO_CREDENTIALS in reason:
            return PermissionError(f"{start}: {NO_CREDENTIALS}")
        if _METADATA_SERVICE.search(reason):
            return PermissionError(f"{start}: {NO_CREDENTIALS} ({reason})")
        if code == "301" or _WRONG_REGION.search(reason):
            return OSError(
                f"{start}: the bucket is in another region; set AWS_REGION to that one ({reason})"
            )
    if isinstance(error, FileNotFoundError | exceptions.NotFoundError) or code == "404":
        return FileNotFoundError(f"{start}: it does not exist; check the name ({reason})")
    if isinstance(error, refused) or code in ("401", "403"):
        return PermissionError(
            f"{start}: access was refused; check the credentials and what they allow ({reason})"
        )
    if "Range request not supported" in reason:
        return OSError(f"{start}: the server must answer Range requests, and this one does not")
    return OSError(f"{start}: {reason}")
