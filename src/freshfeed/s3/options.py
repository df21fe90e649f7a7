"""`lake.storage`, which is in delta-rs's words, as each of the lake's clients takes it."""

import re
from urllib.parse import urlsplit

from freshfeed.config import Settings

# delta-rs takes a name in any case, with or without `aws_`, and these other spellings.
_SPELLINGS = {"endpoint_url": "endpoint", "token": "session_token", "default_region": "region"}
_S3A_NAMES = {
    "access_key_id": "access.key",
    "secret_access_key": "secret.key",
    "session_token": "session.token",
    "region": "endpoint.region",
    "endpoint": "endpoint",
}
_SECRETS = ("access_key_id", "secret_access_key", "session_token")
_INNER_CAUSE = re.compile(
    r"<Code>(\w+)<|(Connection refused|dns error|timed out|UnknownIssuer|NotValidForName|Expired)"
)
_YES = ("true", "1", "on", "yes", "y")


def is_on_s3(settings: Settings) -> bool:
    return settings.lake_url.startswith("s3a://")  # as which `s3://` is read


def s3_options(settings: Settings) -> dict[str, str]:
    """Each option under one name. An endpoint implies a region, so that no client asks a cloud for one."""
    given = {_usual(name): value for name, value in _given(settings).items()}
    implied = {"region": "us-east-1"} if "endpoint" in given else {}
    if given.get("endpoint", "").startswith("http://"):
        implied["allow_http"] = "true"
    return implied | given


def delta_rs_options(settings: Settings) -> dict[str, str]:
    """For a lake anywhere."""
    given = _given(settings)
    if not is_on_s3(settings):
        return given
    named = set(map(_usual, given))
    return given | {f"aws_{name}": value for name, value in s3_options(settings).items() if name not in named}


def s3a_properties(settings: Settings) -> dict[str, str]:
    """Hadoop's, for the lake's bucket alone: our login is not for a team's other buckets."""
    if not is_on_s3(settings):
        return {}
    options = s3_options(settings)
    properties = {ours: options[theirs] for theirs, ours in _S3A_NAMES.items() if theirs in options}
    if "endpoint" in options:
        properties["path.style.access"] = str(options.get("virtual_hosted_style_request", "").lower() not in _YES)
    if "access_key_id" in options:  # else a cluster's own provider would win
        kind = "Temporary" if "session_token" in options else "Simple"
        properties["aws.credentials.provider"] = f"org.apache.hadoop.fs.s3a.{kind}AWSCredentialsProvider"
    bucket = urlsplit(settings.lake_url).netloc
    return {f"fs.s3a.bucket.{bucket}.{name}": value for name, value in properties.items()}


def cause_without_secrets(error: Exception, settings: Settings) -> str:
    """One line, with the innermost cause. S3 quotes the request that it refuses, session token and all."""
    text, options = str(error).strip(), s3_options(settings)
    for secret in filter(None, map(options.get, _SECRETS)):
        text = text.replace(secret, "***")
    line = text.partition("\n")[0].partition(": <?xml")[0]
    inner = _INNER_CAUSE.search(text.removeprefix(line))
    return f"{line} ({inner[inner.lastindex or 0]})" if inner else line


def _given(settings: Settings) -> dict[str, str]:
    return {name: value.get_secret_value() for name, value in settings.lake.storage.items()}


def _usual(name: str) -> str:
    name = name.lower().removeprefix("aws_")
    return _SPELLINGS.get(name, name)
