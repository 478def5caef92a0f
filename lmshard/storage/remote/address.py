"""The URLs at which a dataset may lie."""

import re
from urllib.parse import unquote

from lmshard.errors import LmshardError

STORE_SCHEMES = ("s3", "gs", "az")
WEB_SCHEMES = ("https", "http")

_BUCKET = re.compile(r"[a-zA-Z0-9][a-zA-Z0-9._-]*")
_HOST = re.compile(r"([a-zA-Z0-9][a-zA-Z0-9._-]*|\[[0-9a-fA-F:.]+\])(:\d{1,5})?")
_CONTROL_OR_SURROGATE = re.compile(r"[\x00-\x1f\x7f\ud800-\udfff]")


def normalized(url: str) -> str:
    """With a lower-case scheme, and no doubled or final slash. No refusal quotes the URL, which may hold a secret."""
    scheme, _, rest = url.partition("://")
    scheme = scheme.lower()
    is_web = scheme in WEB_SCHEMES
    authority, *names = rest.split("/")
    has_query = "?" in rest and (is_web or "=" in rest.partition("?")[2])
    if has_query or "@" in authority or (":" in authority and "@" in rest and not is_web):
        raise LmshardError(
            f"This {scheme}:// URL holds credentials or a query, which would reach logs and saved states. Name the "
            "dataset without them, by s3://, gs:// or az://, and give the credentials in the environment."
        )
    if not (_HOST if is_web else _BUCKET).fullmatch(authority):
        form = "HOST" if is_web else "BUCKET"
        raise LmshardError(f"This {scheme}:// URL names no valid {form.lower()}. Write {scheme}://{form}/FOLDER.")
    names = [name for name in names if name]
    if "." in names or ".." in names or _CONTROL_OR_SURROGATE.search(rest):
        raise LmshardError(f"This {scheme}:// URL holds '.', '..' or a control character. Spell its path out.")
    return "/".join([f"{scheme}://{authority}", *names])


def root_and_key(address: str) -> tuple[str, str]:
    scheme, _, rest = address.partition("://")
    authority, _, key = rest.partition("/")
    return f"{scheme}://{authority}", unquote(key) if scheme in WEB_SCHEMES else key
