"""Makes one request of the Hub: retries what may pass, and words what does not."""

import errno
import re
import time
from collections.abc import Callable
from typing import TypeVar

from huggingface_hub import constants, errors, get_session, get_token
from huggingface_hub.utils import httpx, parse_ratelimit_headers  # type: ignore[attr-defined]

from repack.errors import HubError

Result = TypeVar("Result")

TIMEOUT_SECONDS = 20
RETRY_SECONDS = (0.5, 1.0, 2.0, 4.0)
LONGEST_WAIT_SECONDS = 30
COMMIT_SECONDS = 300  # the Hub is silent while it verifies large files

_XET_STATUS = re.compile(r"HTTP status (?:client|server) error \((\d{3})")
_XET_OUTAGE = re.compile(r"Network error|Timeout|Reqwest|Request (middleware )?(error|failed)")


class HubNotFoundError(HubError):
    """The Hub has no such repo, revision or discussion, or does not show it to this token."""


class HubUnavailableError(HubError):
    """The Hub is out of reach, failing or rate-limiting. The same request may work later."""

    def __init__(self, message: str, retry_after: float = 0, *, turned_away: bool = False) -> None:
        super().__init__(message)
        self.retry_after = retry_after
        self.turned_away = turned_away
        """The Hub certainly did not act on the request."""


def call_hub(
    repo_id: str, request: Callable[[], Result], *, repeatable: bool = True, slow: bool = False
) -> Result:
    """The result of `request`. Unless it is `repeatable`, the Hub never acts on it twice."""
    seconds = COMMIT_SECONDS if slow else TIMEOUT_SECONDS
    for pause in RETRY_SECONDS:
        try:
            return _call_once(repo_id, request, seconds)
        except HubUnavailableError as error:
            if error.retry_after > LONGEST_WAIT_SECONDS or not (repeatable or error.turned_away):
                raise
            time.sleep(max(pause, error.retry_after))
    return _call_once(repo_id, request, seconds)


def offline_error(repo_id: str) -> HubError:
    return HubError(
        f"{repo_id}: offline mode is on, and the cache does not hold what is needed. "
        "Unset HF_HUB_OFFLINE, or give a folder."
    )


def _call_once(repo_id: str, request: Callable[[], Result], seconds: float) -> Result:
    try:
        get_session().timeout = seconds  # most calls take none, and would wait for ever
        return request()
    except (httpx.HTTPError, OSError, ValueError, RuntimeError) as error:
        if getattr(error, "errno", None) == errno.ENOMEM:
            raise MemoryError from error
        raise _explain(repo_id, _network_cause(error)) from error


def _network_cause(error: Exception) -> BaseException:
    """Downloads and uploads wrap the error that says what happened in one that does not."""
    cause: BaseException | None = error
    while cause and not isinstance(cause, errors.BadRequestError):
        if isinstance(cause, httpx.HTTPError | errors.OfflineModeIsEnabled):
            return cause
        cause = cause.__cause__
    return error


def _explain(repo_id: str, error: BaseException) -> HubError:
    match error:
        case errors.OfflineModeIsEnabled():
            return offline_error(repo_id)
        case errors.LocalTokenNotFoundError():
            return HubError(f"{repo_id}: writing to the Hub needs a token. Run `hf auth login`.")
        case errors.HfHubHTTPError():
            return _explain_answer(repo_id, error)
        case httpx.LocalProtocolError() | UnicodeEncodeError():  # their text quotes the token
            return HubError(f"{repo_id}: the token or a name has characters that cannot be sent.")
        case httpx.TimeoutException():
            return HubUnavailableError(f"{repo_id}: {constants.ENDPOINT} did not answer in time.")
        case httpx.HTTPError():
            return HubUnavailableError(
                f"{repo_id}: cannot reach {constants.ENDPOINT} ({error}). Check the connection."
            )
        case RuntimeError() | OSError() if _is_xet_outage(str(error)):
            return HubUnavailableError(f"{repo_id}: the Hub's storage failed ({error!s:.200}).")
    return HubError(f"{repo_id}: {error}")


def _is_xet_outage(message: str) -> bool:
    """The Xet client raises built-in errors, whose text alone tells what happened."""
    if status := _XET_STATUS.search(message):
        return int(status[1]) in (408, 429) or int(status[1]) >= 500
    return _XET_OUTAGE.search(message) is not None or "503 Service Unavailable" in message


def _explain_answer(repo_id: str, error: errors.HfHubHTTPError) -> HubError:
    status = error.response.status_code
    match error:
        case errors.GatedRepoError():
            return HubError(
                f"{repo_id} is gated. Ask for access at {constants.ENDPOINT}/{repo_id}"
                + ("." if get_token() else ", then run `hf auth login`.")
            )
        case errors.RepositoryNotFoundError() if get_token():
            return HubNotFoundError(
                f"{repo_id} is not a folder here, and the Hub shows your token no such model. "
                "Check the name and, if the repo is private, the token's access."
            )
        case errors.RepositoryNotFoundError():
            return HubNotFoundError(
                f"{repo_id} is not a folder here, nor a public model on the Hub. "
                "If it is private, run `hf auth login` or set HF_TOKEN."
            )
        case errors.RevisionNotFoundError():
            return HubNotFoundError(f"{repo_id} has no such branch, tag or commit.")
        case errors.DisabledRepoError():
            return HubError(f"{repo_id} has been disabled on the Hub.")
        case _ if error.response.headers.get("X-Error-Code") == "EgressLimitReached":
            return HubError(f"{repo_id}: the Hub's limit on downloads has been reached.")
    if status == 429:
        wait = _asked_wait(error.response)
        return HubUnavailableError(
            f"{repo_id}: the Hub is rate-limiting these requests. Try again "
            + (f"in {wait} s." if wait else "in a few minutes.")
            + ("" if get_token() else " The limit is higher after `hf auth login`."),
            wait,
            turned_away=True,
        )
    answer = f"{repo_id}: the Hub answered {status} {error.response.reason_phrase}"
    if status >= 500 or status == 408:
        return HubUnavailableError(f"{answer}. Try again later.", _asked_wait(error.response))
    if error.server_message:
        answer += f": {error.server_message[:300]}"
    if status in (401, 403):
        return HubError(f"{answer.rstrip('.')}. Check the token and its permissions.")
    return HubNotFoundError(answer) if status in (404, 410) else HubError(answer)


def _asked_wait(response: httpx.Response) -> int:
    quota = parse_ratelimit_headers(response.headers)
    if quota and quota.remaining == 0:
        return quota.reset_in_seconds
    seconds = response.headers.get("Retry-After", "")
    return int(seconds) if seconds.isdecimal() else 0
