"""The hub's own client, and which URLs are the hub's."""

import functools
import os
import re
from typing import Any
from urllib.parse import unquote, urlsplit

from lmshard.sources.retry import RateLimited, retrying

_FILE_PATH = re.compile(
    r"(?P<repository>(datasets/|spaces/)?([\w.-]+/)?[\w.-]+)/resolve/(refs/(convert|pr)/)?[^/?#]+/(?P<path>[^?#]+)"
)
_TOO_MANY_REQUESTS = 429


@functools.cache
def library() -> Any:
    """`huggingface_hub`, made to wait out a rate limit in every request, including those that `datasets` sends."""
    import huggingface_hub
    import huggingface_hub.utils

    huggingface_hub.utils.disable_progress_bars()
    if hasattr(huggingface_hub, "set_client_factory"):
        from huggingface_hub.utils._http import default_client_factory

        huggingface_hub.set_client_factory(lambda: _made_patient(default_client_factory()))
        os.register_at_fork(before=huggingface_hub.close_session)
    else:  # before 1.0, which transformers 4 needs, each process has a session of `requests`
        from huggingface_hub.utils._http import _default_backend_factory

        huggingface_hub.configure_http_backend(lambda: _made_patient(_default_backend_factory()))
    return huggingface_hub


def headers() -> dict[str, str]:
    """These hold the user's token, if there is one."""
    return dict(library().utils.build_hf_headers(library_name="lmshard"))


def is_file_url(url: str) -> bool:
    return _match_file(url) is not None


def pinned_name(file_url: str, commit: str) -> str:
    """The hf:// name of the same file."""
    match = _match_file(file_url)
    assert match
    return f"hf://{match['repository']}@{commit}/{unquote(match['path'])}"


def _match_file(url: str) -> re.Match[str] | None:
    # The text is compared, not the parsed host: parsers disagree on odd URLs, and this decides who gets the token.
    prefix = (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/") + "/"
    if not url.lower().startswith(prefix.lower()):
        return None
    return _FILE_PATH.match(url[len(prefix) :])


def _made_patient(client: Any) -> Any:
    send = client.send

    def send_once(request: Any, options: dict[str, Any]) -> Any:
        response = send(request, **options)
        if response.status_code == _TOO_MANY_REQUESTS:
            response.close()
            raise RateLimited(urlsplit(str(response.url)).hostname or "the hub", response.headers)
        return response

    def send_patiently(request: Any, **options: Any) -> Any:
        return retrying(lambda: send_once(request, options))

    client.send = send_patiently
    return client
