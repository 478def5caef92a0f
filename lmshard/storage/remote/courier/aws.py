"""What obstore leaves to botocore, where that is installed: profiles, single sign-on, and aborting uploads."""

import importlib.util
import os
import re
from datetime import datetime, timedelta, timezone
from functools import cached_property
from typing import Any

from lmshard.storage.remote.courier.failures import Failed, without_secrets
from lmshard.storage.remote.wire import Failure

_ASK_AGAIN_WITHIN = timedelta(minutes=6)  # obstore asks 5 minutes before credentials expire
_ROLE_VARIABLES = (
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
)


def _variable(*names: str) -> str | None:
    return next(filter(None, map(os.environ.get, names)), None)


def _is_true(name: str) -> bool:
    return os.environ.get(name, "").lower() in ("1", "true", "yes", "on")


def _require_well_formed(endpoint: str | None) -> None:
    """obstore panics on these."""
    if endpoint and not re.fullmatch(r"https?://\S+", endpoint, re.IGNORECASE):
        raise Failed(Failure("refused", "the endpoint is no URL. Write AWS_ENDPOINT_URL as https://HOST:PORT"))
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_REGION", "AWS_DEFAULT_REGION"):
        if not os.environ.get(name, "").isprintable():
            raise Failed(Failure("refused", f"{name} holds a line break or another control character. Remove that"))


class Aws:
    def __init__(self) -> None:
        self._endpoint = _variable("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
        self._region = _variable("AWS_REGION", "AWS_DEFAULT_REGION")
        self._has_botocore = importlib.util.find_spec("botocore") is not None

    def settings(self) -> dict[str, Any]:
        """For obstore, which reads the environment too."""
        settings: dict[str, Any] = {"unsigned_payload": True}  # hashing each upload would double its cost
        has_keys = _variable("AWS_ACCESS_KEY_ID") and _variable("AWS_SECRET_ACCESS_KEY")
        is_settled = (has_keys and (self._region or self._endpoint)) or _is_true("AWS_SKIP_SIGNATURE")
        if self._has_botocore and (not is_settled or _variable("AWS_PROFILE")):
            settings |= self._found_by_botocore
        elif not has_keys and not is_settled:
            if _variable("AWS_PROFILE"):
                raise Failed(Failure("refused", "AWS_PROFILE needs botocore. Install lmshard's `s3` extra"))
            if _is_true("AWS_EC2_METADATA_DISABLED") and not _variable(*_ROLE_VARIABLES):
                settings["skip_signature"] = True
        _require_well_formed(self._endpoint)
        if self._endpoint:
            settings["endpoint"] = self._endpoint
        if self._region:
            settings["region"] = self._region
        return settings

    @cached_property
    def _session(self) -> Any:
        import botocore.session

        return botocore.session.get_session()

    @cached_property
    def _found_by_botocore(self) -> dict[str, Any]:
        try:
            profile = self._session.get_scoped_config()
            credentials = None if _is_true("AWS_SKIP_SIGNATURE") else self._session.get_credentials()
            if credentials:
                credentials.get_frozen_credentials()
        except Exception as error:
            # What a credential_process printed may be anything.
            cause = "" if type(error).__name__ == "CredentialRetrievalError" else without_secrets(str(error))
            raise Failed(Failure("denied", cause or "no credentials could be had")) from None
        self._region = self._region or profile.get("region")
        self._endpoint = self._endpoint or profile.get("endpoint_url")
        if credentials is None:  # a public bucket needs none
            return {"skip_signature": True}

        def provide() -> dict[str, Any]:
            current = credentials.get_frozen_credentials()
            return {
                "access_key_id": current.access_key,
                "secret_access_key": current.secret_key,
                "token": current.token,
                "expires_at": datetime.now(timezone.utc) + _ASK_AGAIN_WITHIN,
            }

        return {"credential_provider": provide}

    def abort_uploads(self, bucket: str, key: str) -> None:
        if not self._has_botocore:
            cause = f"removing the unfinished upload of {key} needs botocore. Install lmshard's `s3` extra"
            raise Failed(Failure("refused", cause))
        from botocore.exceptions import BotoCoreError, ClientError

        try:
            client = self._session.create_client("s3", region_name=self._region, endpoint_url=self._endpoint)
            for upload in client.list_multipart_uploads(Bucket=bucket, Prefix=key).get("Uploads", []):
                if upload["Key"] == key:
                    client.abort_multipart_upload(Bucket=bucket, Key=key, UploadId=upload["UploadId"])
        except ClientError as error:
            code = error.response["Error"].get("Code")
            if code == "AccessDenied":
                cause = f"removing the unfinished upload of {key} needs s3:ListBucketMultipartUploads and "
                raise Failed(Failure("refused", f"{cause}s3:AbortMultipartUpload. Allow them")) from None
            raise Failed(Failure("passing", str(code))) from None
        except BotoCoreError as error:
            raise Failed(Failure("passing", type(error).__name__)) from None
