"""A mock of the Hugging Face Hub with one data set, written from what huggingface_hub sends and expects.

A small file is kept in git, and its redirect gives no size. A larger one is in LFS, behind an ETag of the CDN's own.
"""

from urllib.parse import parse_qs, quote

from tests.rigs.store_servers.mock import Mock, number_of, serve
from tests.rigs.stores import PASSWORD

REPOSITORY = "datasets/owner/data"
COMMIT = "c" * 40
LFS_FROM = 50_000


class Hub(Mock):
    def answer(self, path, query):
        if path.startswith("/cdn/"):
            file = self.root / path.removeprefix("/cdn/")
            return self.send_file(file, {"ETag": f'"cdn-{number_of(file)}"', "Accept-Ranges": "bytes"})
        if self.headers.get("Authorization") != f"Bearer {PASSWORD}":
            return self.fail(401, "Unauthorized")
        if path.startswith("/datasets/owner/old-name/"):
            return self.send(307, headers={"Location": self.path.replace("old-name", "data", 1)})
        if path.startswith(f"/{REPOSITORY}/resolve/main/"):
            return self.resolve(path.partition("/resolve/main/")[2])
        if path.startswith(f"/api/{REPOSITORY}/tree/main"):
            return self.tree(self.root / path.partition("/tree/main")[2].lstrip("/"))
        if path == f"/api/{REPOSITORY}/paths-info/main":
            files = [self.root / name for name in parse_qs(self.body.decode())["paths"]]
            return self.send_json(200, [self.entry(file) for file in files if file.exists()])
        if path == f"/api/{REPOSITORY}":
            return self.send_json(200, {"id": "owner/data", "sha": COMMIT})
        return self.fail(404, "RepoNotFound")

    def resolve(self, name):
        file = self.root / name
        if not file.is_file():
            return self.fail(404, "EntryNotFound")
        headers = {"X-Repo-Commit": COMMIT, "X-Linked-Etag": f'"{oid(file)}"', "Location": f"/cdn/{quote(name)}"}
        if file.stat().st_size < LFS_FROM:
            return self.send(307, b"Temporary Redirect", headers)
        return self.send(302, b"Found", {**headers, "X-Linked-Size": file.stat().st_size})

    def tree(self, folder):
        if not folder.is_dir():
            return self.fail(404, "EntryNotFound")
        return self.send_json(200, [self.entry(file) for file in sorted(folder.iterdir())])

    def entry(self, file):
        kind = "file" if file.is_file() else "directory"
        return {"type": kind, "path": self.name_of(file), "oid": oid(file), "size": file.stat().st_size}

    def fail(self, status, code):
        self.send_json(status, {"error": code}, {"X-Error-Code": code})


def oid(file):
    return f"{number_of(file):040x}"


if __name__ == "__main__":
    serve(Hub)
