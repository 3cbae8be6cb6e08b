"""What obstore cannot do on S3, and botocore can: profiles, and keys that are not clean paths."""

import contextlib
import functools
import importlib.util
import os
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from typing import Any

from obstore.store import AzureStore, GCSStore, S3Store

from aioloader.datasets._messages import NO_CREDENTIALS
from aioloader.datasets._outages import STALL_SECONDS

_SHARED_FILES = {
    "AWS_CONFIG_FILE": "~/.aws/config",
    "AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials",
}
_ROLE_VARIABLES = (
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
)
_ENDPOINT_VARIABLES = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
_CLOUDS = {S3Store: "AWS", GCSStore: "GOOGLE", AzureStore: "AZURE"}
_ASKED_AGAIN = timedelta(minutes=8)
"""botocore's credentials have at least ten minutes left."""


class Profile:
    """Gives obstore a profile's credentials. A pickle holds only the name."""

    def __init__(self, name: str | None) -> None:
        self.name = name

    @functools.cached_property
    def session(self) -> Any:
        import botocore.session

        return botocore.session.Session(profile=self.name)

    def __call__(self) -> dict[str, Any]:
        if (credentials := self.session.get_credentials()) is None:
            raise PermissionError(NO_CREDENTIALS)
        if not hasattr(credentials, "refresh_needed"):
            vars(self).pop("session", None)  # so that keys that a tool rotates are read again
        now = credentials.get_frozen_credentials()
        return {
            "access_key_id": now.access_key,
            "secret_access_key": now.secret_key,
            "token": now.token,
            "expires_at": datetime.now(UTC) + _ASKED_AGAIN,
        }

    def __reduce__(self) -> tuple[Any, ...]:
        return Profile, (self.name,)


def no_credentials() -> dict[str, Any]:
    raise PermissionError(NO_CREDENTIALS)


def _given(*variables: str) -> str | None:
    return next(filter(None, map(os.environ.get, variables)), None)


def _is_true(value: object) -> bool:
    return str(value).lower() in ("1", "true", "on", "yes", "y")


def has_botocore() -> bool:
    return importlib.util.find_spec("botocore") is not None


def settings() -> dict[str, Any]:
    """What to tell obstore besides the environment, which it reads itself and which comes first."""
    name = _given("AWS_PROFILE", "AWS_DEFAULT_PROFILE")
    files = (os.path.expanduser(_given(key) or path) for key, path in _SHARED_FILES.items())
    settled = _given("AWS_ACCESS_KEY_ID") or _is_true(_given("AWS_SKIP_SIGNATURE"))
    if (name or any(map(os.path.isfile, files))) and has_botocore():
        return _of_profile(Profile(name), bool(settled))
    if name and not settled:
        raise ModuleNotFoundError(
            f"the AWS profile {name!r} needs botocore; install aioloader with its [aws] extra",
            name="botocore",
        )
    if _is_true(_given("AWS_EC2_METADATA_DISABLED")) and not (settled or _given(*_ROLE_VARIABLES)):
        return {"credential_provider": no_credentials}  # obstore would ask the service anyway
    return {}


def _of_profile(profile: Profile, settled: bool) -> dict[str, Any]:
    from botocore.exceptions import BotoCoreError

    try:
        config = profile.session.get_scoped_config()
    except BotoCoreError as error:
        if settled:
            return {}
        raise ValueError(f"cannot use the AWS profile: {error}; check AWS_PROFILE") from None
    found: dict[str, Any] = {} if settled else {"credential_provider": profile}
    if config.get("region") and not _given("AWS_REGION", "AWS_DEFAULT_REGION"):
        found["region"] = config["region"]
    if not _given(*_ENDPOINT_VARIABLES) and (endpoint := _endpoint(profile.session, config)):
        found["endpoint"] = endpoint
        found["client_options"] = {"allow_http": endpoint.startswith("http://")}
    return found


def _endpoint(session: Any, config: dict[str, Any]) -> str | None:
    """As botocore does, the profile's `[services]` section comes before its `endpoint_url`."""
    if session.get_config_variable("ignore_configured_endpoint_urls"):
        return None
    name = config.get("services")
    if not (services := session.full_config.get("services", {}).get(name, {})) and name:
        raise ValueError(f"the AWS profile names [services {name}], which its file does not have")
    endpoint: str | None = services.get("s3", {}).get("endpoint_url") or config.get("endpoint_url")
    return endpoint


def endpoint_of(store: object) -> str | None:
    """The server of a store that does not use its cloud's own."""
    return getattr(store, "config", {}).get("endpoint") or _given(*_ENDPOINT_VARIABLES)


def is_anonymous(store: Any) -> bool:
    cloud = next(name for kind, name in _CLOUDS.items() if isinstance(store, kind))
    return _is_true(store.config.get("skip_signature") or _given(f"{cloud}_SKIP_SIGNATURE"))


def forget_clients() -> None:
    """The next request through botocore looks for credentials again."""
    _client.cache_clear()


def can_reach(store: object) -> bool:
    """Whether botocore can make the requests that `store` would."""
    if not (isinstance(store, S3Store) and has_botocore()):
        return False
    return isinstance(store.credential_provider, Profile | None)


class Bucket:
    """An `S3Store` as botocore sees it. Keys are relative to the store's prefix."""

    def __init__(self, store: S3Store, attempts: int = 1) -> None:
        config: dict[str, Any] = dict(store.config)
        provider: Any = store.credential_provider
        self._name, self._prefix = config["bucket"], f"{store.prefix}/" if store.prefix else ""
        self._client = _client(
            os.getpid(),
            provider and provider.name,
            is_anonymous(store),
            attempts,
            region_name=config.get("region") or _given("AWS_REGION"),
            endpoint_url=endpoint_of(store),
            aws_access_key_id=config.get("access_key_id"),
            aws_secret_access_key=config.get("secret_access_key"),
            aws_session_token=config.get("token"),
        )

    def list(self, folder: str) -> Iterator[tuple[str, int, str]]:
        """Each object's key, size and ETag."""
        pages = self._client.get_paginator("list_objects_v2")
        with _as_os_errors():
            for page in pages.paginate(Bucket=self._name, Prefix=self._prefix + folder):
                for item in page.get("Contents", ()):
                    yield item["Key"].removeprefix(self._prefix), item["Size"], item["ETag"]

    def head(self, key: str) -> dict[str, Any]:
        with _as_os_errors():
            return dict(self._client.head_object(Bucket=self._name, Key=self._prefix + key))

    def get(self, key: str, **options: str) -> tuple[dict[str, Any], bytes]:
        with _as_os_errors():
            reply = self._client.get_object(Bucket=self._name, Key=self._prefix + key, **options)
            return reply, reply["Body"].read()


@functools.lru_cache(maxsize=8)
def _client(pid: int, profile: str | None, anonymous: bool, attempts: int, **arguments: Any) -> Any:
    """`pid` keeps a forked child off its parent's connections."""
    from botocore import UNSIGNED
    from botocore.config import Config

    signing = {"signature_version": UNSIGNED} if anonymous else {}
    config = Config(retries={"total_max_attempts": attempts}, read_timeout=STALL_SECONDS, **signing)
    with _as_os_errors():
        return Profile(profile).session.create_client("s3", config=config, **arguments)


@contextlib.contextmanager
def _as_os_errors() -> Iterator[None]:
    from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError

    try:
        yield
    except NoCredentialsError:
        raise OSError(NO_CREDENTIALS) from None
    except BotoCoreError as error:
        raise OSError(str(error)) from None
    except ClientError as error:
        status = error.response["ResponseMetadata"]["HTTPStatusCode"]
        raise OSError(f"status code: {status}: {error}") from None
