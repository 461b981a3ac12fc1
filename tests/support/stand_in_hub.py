"""A Hub on loopback, with as much of its HTTP API as huggingface_hub uses on repack's behalf."""

import base64
import hashlib
import json
import re
from pathlib import Path
from urllib.parse import unquote

from tests.support.hub_models import ACCOUNT, CREATED, Comment, Refusal, Repo, new_id
from tests.support.loopback import Answer, LoopbackServer

TOKEN = "hf_standInTokenThatMustNeverLeak"
TREE_PAGE = 5
COMMENT_CHARACTERS = 65_536
REPO = r"(?P<repo>[^/]+/[^/]+)"
THREAD = rf"/api/models/{REPO}/discussions/(?P<thread>\d+)"


class StandInHub(LoopbackServer):
    def __init__(self):
        super().__init__()
        self.repos = {}
        self._large_files = {}

    def environment(self, home):
        """What points a new process's huggingface_hub at this Hub and nowhere else."""
        return {
            "HF_ENDPOINT": self.url,
            "HF_HOME": str(home),
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_TOKEN": TOKEN,
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_XET": "1",
            "NO_PROXY": "127.0.0.1",
        }

    def add_repo(self, name, files=None, **settings):
        repo = self.repos[name] = Repo(name, **settings)
        repo.commit(files or {".gitattributes": b"*.safetensors filter=lfs\n"})
        return repo

    def route(self, request):
        routes = {
            "GET /api/whoami-v2": self._whoami,
            "POST /api/repos/create": self._create_repo,
            "POST /api/validate-yaml": lambda request: {},
            rf"GET /api/models/{REPO}(/revision/(?P<revision>[^/]+))?": self._info,
            rf"GET /api/models/{REPO}/tree/(?P<revision>[^/]+)": self._tree,
            rf"(GET|HEAD) /{REPO}/resolve/(?P<revision>[^/]+)/(?P<name>.+)": self._file,
            rf"POST /api/models/{REPO}/preupload/(?P<revision>[^/]+)": self._preupload,
            rf"POST /{REPO}\.git/info/lfs/objects/batch": self._batch,
            r"PUT /storage/(?P<oid>\w+)": self._store,
            rf"POST /api/models/{REPO}/commit/(?P<revision>[^/]+)": self._commit,
            rf"GET /api/models/{REPO}/discussions": self._list_threads,
            rf"POST /api/models/{REPO}/discussions": self._open_thread,
            f"GET {THREAD}": self._show_thread,
            f"POST {THREAD}/comment": self._comment,
            rf"POST {THREAD}/comment/(?P<comment_id>\w+)/edit": self._edit,
            f"POST {THREAD}/status": self._set_status,
        }
        try:
            for pattern, handle in routes.items():
                if match := re.fullmatch(pattern, f"{request.method} {request.path}"):
                    with self.lock:
                        result = handle(request, **self._arguments(request, match))
                    return result if isinstance(result, Answer) else Answer(result)
            raise Refusal(404, "NoSuchRoute")
        except Refusal as refusal:
            return refusal.answer

    def _arguments(self, request, match):
        arguments = {key: unquote(value) for key, value in match.groupdict().items() if value}
        if "repo" in arguments:
            repo = arguments["repo"] = self.repos.get(arguments["repo"])
            if repo is None or (repo.private and not _is_signed_in(request)):
                raise Refusal(404 if _is_signed_in(request) else 401, "RepoNotFound")
            if "thread" in arguments:
                arguments["thread"] = repo.threads.get(int(arguments["thread"]))
                if arguments["thread"] is None:
                    raise Refusal(404, "DiscussionNotFound")
        if request.method == "POST" and not _is_signed_in(request):
            raise Refusal(401, "Unauthorized")
        return arguments

    def _whoami(self, request):
        if not _is_signed_in(request):
            raise Refusal(401, "Unauthorized")
        return {"type": "user", "name": ACCOUNT, "orgs": []}

    def _create_repo(self, request):
        name = "{organization}/{name}".format(**request.json)
        if name in self.repos:
            raise Refusal(409, "You already created this model repo")
        self.add_repo(name, private=request.json.get("visibility") == "private")
        return {"url": f"{self.url}/{name}"}

    def _info(self, request, repo, revision="main"):
        return {"id": repo.name, "sha": repo.resolve(revision), "private": repo.private}

    def _tree(self, request, repo, revision):
        recursive = request.query.get("recursive", "").lower() == "true"
        entries = {}
        for path, content in repo.files(revision).items():
            top, nested, _ = path.partition("/")
            if nested:
                entries[top] = {"type": "directory", "path": top, "size": 0, "oid": "0" * 40}
            if recursive or not nested:
                size, oid = len(content), _oid(content)
                entries[path] = {"type": "file", "path": path, "size": size, "oid": oid}
        end = int(request.query.get("cursor", 0)) + TREE_PAGE
        more = f'<{self.url}{request.path}?recursive={recursive}&cursor={end}>; rel="next"'
        page = list(entries.values())[end - TREE_PAGE : end]
        return Answer(page, headers={"Link": more} if end < len(entries) else {})

    def _file(self, request, repo, revision, name):
        if repo.gated:
            raise Refusal(403 if _is_signed_in(request) else 401, "GatedRepo")
        content = repo.files(revision).get(name)
        if content is None:
            raise Refusal(404, "EntryNotFound")
        headers = {"X-Repo-Commit": repo.resolve(revision), "ETag": f'"{_oid(content)}"'}
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers.get("Range", ""))
        if not wanted:
            return Answer(content, headers=headers)
        start = int(wanted[1])
        part = content[start : int(wanted[2] or len(content)) + 1]
        headers["Content-Range"] = f"bytes {start}-{start + len(part) - 1}/{len(content)}"
        return Answer(part, 206, headers)

    def _preupload(self, request, repo, revision):
        present = repo.files(revision)
        ignored = request.json.get("gitIgnore") or present.get(".gitignore", b"").decode()

        def describe(path):
            large = path.endswith(".safetensors")
            oid = _oid(present[path], large) if path in present else None
            skip = any(map(Path(path).match, ignored.split()))
            mode = "lfs" if large else "regular"
            return {"path": path, "uploadMode": mode, "shouldIgnore": skip, "oid": oid}

        return {"files": [describe(file["path"]) for file in request.json["files"]]}

    def _batch(self, request, repo):
        objects = request.json["objects"]
        for each in objects:
            if each["oid"] not in self._large_files:
                each["actions"] = {"upload": {"href": f"{self.url}/storage/{each['oid']}"}}
        return {"transfer": "basic", "objects": objects}

    def _store(self, request, oid):
        self._large_files[oid] = request.body
        return {}

    def _commit(self, request, repo, revision):
        files = dict(repo.files(revision))
        for line in map(json.loads, request.body.splitlines()):
            kind, value = line["key"], line["value"]
            if kind == "header":
                if value.get("parentCommit") not in (None, repo.resolve(revision)):
                    raise Refusal(412, "A commit has happened since. Please refresh and try again.")
            elif kind == "deletedFile":
                del files[value["path"]]
            elif kind == "lfsFile":
                files[value["path"]] = self._large_files[value["oid"]]
            else:
                files[value["path"]] = base64.b64decode(value["content"])
        ref, result = f"refs/heads/{revision}", {}
        if request.query.get("create_pr"):
            number = repo.open_thread("Upload", ACCOUNT, "", is_pull_request=True).number
            ref = f"refs/pr/{number}"
            result["pullRequestUrl"] = f"{self.url}/{repo.name}/discussions/{number}"
        sha = repo.commit(files, ref)["newSha"]
        return result | {"commitOid": sha, "commitUrl": f"{self.url}/{repo.name}/commit/{sha}"}

    def _list_threads(self, request, repo):
        kind = request.query.get("type", "all")
        threads = [
            self._show_thread(request, repo, thread)
            for thread in repo.threads.values()
            if request.query.get("author", thread.author) == thread.author
            and kind in ("all", "pull_request" if thread.is_pull_request else "discussion")
        ]
        return {"count": len(threads), "start": 0, "discussions": threads}

    def _open_thread(self, request, repo):
        text = _checked(request.json["description"])
        return {"num": repo.open_thread(request.json["title"], ACCOUNT, text).number}

    def _show_thread(self, request, repo, thread):
        return {
            "num": thread.number,
            "title": thread.title,
            "author": {"name": thread.author},
            "createdAt": CREATED,
            "status": thread.status,
            "repo": {"name": repo.name, "type": "model"},
            "isPullRequest": thread.is_pull_request,
            "changes": {"base": "refs/heads/main"},
            "filesWithConflicts": [],
            "events": [comment.to_json() for comment in thread.comments],
        }

    def _comment(self, request, repo, thread):
        thread.comments.append(Comment(ACCOUNT, _checked(request.json["comment"])))
        return {"newMessage": thread.comments[-1].to_json()}

    def _edit(self, request, repo, thread, comment_id):
        comment = next(comment for comment in thread.comments if comment.id == comment_id)
        if comment.author != ACCOUNT or comment.hidden:
            raise Refusal(403, "Forbidden")
        comment.text = _checked(request.json["content"])
        comment.edits += 1
        return {"updatedComment": comment.to_json()}

    def _set_status(self, request, repo, thread):
        thread.status = request.json["status"]
        event = {"id": new_id(24), "type": "status-change", "createdAt": CREATED}
        return {"newStatus": event | {"data": {"status": thread.status}}}


def _is_signed_in(request):
    return request.headers.get("Authorization") == f"Bearer {TOKEN}"


def _oid(content, large=False):
    if large:
        return hashlib.sha256(content).hexdigest()
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


def _checked(text):
    if len(text) > COMMENT_CHARACTERS:
        raise Refusal(400, "The comment is too long")
    return text
