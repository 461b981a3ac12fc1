"""Keeps one report in a repo's discussions, and one in each pull request."""

from huggingface_hub import DiscussionComment, DiscussionWithDetails, HfApi

from repack.checkpoint.remote_calls import call_hub
from repack.hub.webhook.comment import (
    MARKER,
    CommentSection,
    parse_comment,
    section_key,
    write_comment,
)
from repack.hub.webhook.payload import Push

TITLE = "repack: this checkpoint fails its check"


class Publisher:
    """Looks on the Hub before each write, so a retry or a restart never posts twice."""

    def __init__(self) -> None:
        self._hub = HfApi()

    def publish(self, push: Push, section: CommentSection | None, *, may_start: bool) -> int | None:
        """Set or remove the push's section. Returns the number of the discussion that has it."""
        return call_hub(push.repo_id, lambda: self._publish(push, section, may_start))

    def _publish(self, push: Push, section: CommentSection | None, may_start: bool) -> int | None:
        account = self._hub.whoami(cache=True)["name"]
        thread = self._find_thread(push, account)
        own = _own_report(thread, account) if thread else None
        if thread and own:
            if not own.hidden:  # whoever hid it wants no more
                self._revise(push, thread, own, section)
            return thread.num
        if section is None or not may_start:
            return None
        text = write_comment([section])
        if thread and thread.status in ("open", "draft"):
            self._hub.comment_discussion(push.repo_id, thread.num, text)
            return thread.num
        if thread is None and section.verdict == "fail":
            return self._hub.create_discussion(push.repo_id, TITLE, description=text).num
        return None

    def _find_thread(self, push: Push, account: str) -> DiscussionWithDetails | None:
        if push.pull_request:
            return self._hub.get_discussion_details(push.repo_id, push.pull_request)
        for listed in self._hub.get_repo_discussions(
            push.repo_id, author=account, discussion_type="discussion"
        ):
            thread = self._hub.get_discussion_details(push.repo_id, listed.num)
            own = _own_report(thread, account)
            if own and (not own.hidden or thread.title == TITLE):
                return thread
        return None

    def _revise(
        self,
        push: Push,
        thread: DiscussionWithDetails,
        own: DiscussionComment,
        section: CommentSection | None,
    ) -> None:
        key = section_key(push)
        before = parse_comment(own.content)
        after = [*filter(None, [section]), *(each for each in before if each.key != key)]
        if set(after) == set(before):
            return
        if not thread.is_pull_request:
            # An edit notifies nobody. This goes first because the edit erases what was before.
            was_failing = any(each.key == key and each.verdict == "fail" for each in before)
            starts_failing = section is not None and section.verdict == "fail" and not was_failing
            if starts_failing and thread.status == "closed":
                self._hub.change_discussion_status(push.repo_id, thread.num, "open")
            elif thread.status == "open" and _all_pass(after) and not _all_pass(before):
                self._hub.change_discussion_status(push.repo_id, thread.num, "closed")
        self._hub.edit_discussion_comment(push.repo_id, thread.num, own.id, write_comment(after))


def _own_report(thread: DiscussionWithDetails, account: str) -> DiscussionComment | None:
    """The account's report or, as a hidden comment shows no text, one that may have been."""
    comments = [
        event
        for event in thread.events
        if isinstance(event, DiscussionComment) and event.author == account
    ]
    reports = [each for each in comments if each.content.startswith(MARKER)]
    return next(iter(reports or [each for each in comments if each.hidden]), None)


def _all_pass(sections: list[CommentSection]) -> bool:
    return all(section.verdict == "pass" for section in sections)
