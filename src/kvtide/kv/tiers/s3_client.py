"""Sets up an S3 client from a tier's URL and the AWS_* variables, and decides who is shown which credentials."""

import os
import re
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from obstore.exceptions import BaseError
from obstore.store import S3Store

from kvtide.kv.tiers.naming import NAMESPACE
from kvtide.kv.tiers.url import TierURL

DEFAULT_TIMEOUT = 10
_ENDPOINT_VARIABLES = "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"  # the first wins
_REGION_VARIABLES = "AWS_REGION", "AWS_DEFAULT_REGION"
_HEADER_VARIABLES = "AWS_ACCESS_KEY_ID", "AWS_SESSION_TOKEN", "AWS_TOKEN"
# Not all of amazonaws.com, where anyone can rent a name.
_AMAZON_S3 = re.compile(
    r"https://([a-z0-9-]+\.)*s3(-fips|-accelerate)?(\.dualstack)?([.-][a-z]{2}(-[a-z]+)+-\d+)?(\.vpce)?"
    r"\.amazonaws\.com(\.cn)?(:443)?"
)


def connect(url: TierURL) -> S3Store:
    """Sends no request."""
    if url.port or not re.fullmatch(r"[a-z0-9._-]+", url.host):
        raise url.error("a bucket's name must follow s3://, and a server's address goes in endpoint=")
    if bool(url.username) != bool(url.password):
        raise url.error("give both KEY:SECRET@, or neither")
    if not url.username.isprintable():
        raise url.error("its key holds a control character")
    variables = _read_variables(url)
    # Records have checksums of their own, and signing each with SHA-256 would cost more than sending it.
    config: Any = {"unsigned_payload": True}
    if region := url.options.get("region"):
        config["region"] = _checked_region(url, "region", region)
    endpoints = {"endpoint": url.options.get("endpoint")} | {name: variables.get(name) for name in _ENDPOINT_VARIABLES}
    if given := [(name, _checked_endpoint(url, name, text)) for name, text in endpoints.items() if text is not None]:
        source, endpoint = given[0]
        has_keys = url.username or (variables.get("AWS_ACCESS_KEY_ID") and variables.get("AWS_SECRET_ACCESS_KEY"))
        # Without keys, the client would fetch those of the machine's, container's or pod's role.
        if not has_keys and not may_see_role(endpoint, variables):
            raise url.error(
                f"an endpoint needs keys, and {source} names one; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, "
                "since a role's credentials go only to Amazon S3"
            )
        config["endpoint"] = config["aws_endpoint_url_s3"] = endpoint  # under both names, so that no variable wins
    # Through a provider: given as settings, these would be sent with the environment's session token.
    keys: Any = {"access_key_id": url.username, "secret_access_key": url.password, "token": None, "expires_at": None}
    timeout = timedelta(seconds=url.seconds("timeout", DEFAULT_TIMEOUT))
    try:
        return S3Store(
            url.host,
            prefix=f"{url.path}/{NAMESPACE}".lstrip("/"),
            config=config,
            credential_provider=(lambda: keys) if url.username else None,
            client_options={"allow_http": True, "timeout": timeout, "connect_timeout": timeout},
            # One quick retry, for a stale connection. Beyond that, recomputing beats waiting.
            retry_config={"max_retries": 1, "retry_timeout": timeout / 2},
        )
    except (BaseError, ValueError):
        raise url.error("its prefix, or an AWS_* variable, is not valid") from None


def may_see_role(endpoint: str, variables: Mapping[str, str]) -> bool:
    """Only whoever issued a role's credentials may: Amazon, or a store that itself exchanges the web identity."""
    # With half a web identity, the client would go on to the machine's role.
    has_web_identity = all(map(variables.get, ("AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_ROLE_ARN")))
    is_own_sts = has_web_identity and variables.get("AWS_ENDPOINT_URL_STS", "").rstrip("/") == endpoint
    return is_own_sts or _AMAZON_S3.fullmatch(endpoint) is not None


def _read_variables(url: TierURL) -> dict[str, str]:
    """As the client does, which ignores the case of all that follows AWS_."""
    variables = {name.upper(): value for name, value in os.environ.items() if name.startswith("AWS_")}
    for name, value in variables.items():
        if name in _REGION_VARIABLES:
            _checked_region(url, name, value)
        if name in _HEADER_VARIABLES and not value.isprintable():  # the client would panic
            raise url.error(f"{name} holds a line break or a control character; give the value alone")
    return variables


def _checked_region(url: TierURL, source: str, text: str) -> str:
    # It becomes part of the host's name, so a dot and a slash in it would name another server.
    if not re.fullmatch(r"[\w-]*", text, re.ASCII):
        raise url.error(f"{source} must be a name such as us-east-1")
    return text


def _checked_endpoint(url: TierURL, source: str, text: str) -> str:
    match = re.fullmatch(r"https?://(?:[\w.-]+|\[[0-9a-fA-F:]+\])(?::(\d{1,5}))?(?:/[\w./-]*)?", text, re.ASCII)
    if not match or not 0 < int(match[1] or 443) < 2**16:
        raise url.error(f"{source} must be like https://HOST:PORT, without credentials")
    return text.rstrip("/")
