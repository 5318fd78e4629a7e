"""A mock of Google Cloud Storage's JSON API with one bucket, written from what gcsfs sends and expects."""

from datetime import UTC, datetime

from tests.rigs.store_servers.mock import Mock, number_of, serve
from tests.rigs.stores import PASSWORD

BUCKET = "/storage/v1/b/bucket"


class Storage(Mock):
    def answer(self, path, query):
        if self.headers.get("Authorization") != f"Bearer {PASSWORD}":
            return self.fail(403, "The caller does not have storage.objects.get access")
        if path == BUCKET:
            return self.send_json(200, {"kind": "storage#bucket", "name": "bucket"})
        if path.rstrip("/") == f"{BUCKET}/o":
            return self.listing(query.get("prefix", ""))
        file = self.root / path.partition(f"{BUCKET}/o/")[2]
        if not file.is_file() or int(query.get("generation", number_of(file))) != number_of(file):
            return self.fail(404, "No such object")
        if query.get("alt") == "media":
            return self.send_file(file, {"X-Goog-Generation": number_of(file)})
        return self.send_json(200, self.entry(file))

    def listing(self, prefix):
        found = self.below(prefix)
        items = [self.entry(file) for file in found if file.is_file()]
        prefixes = [f"{self.name_of(file)}/" for file in found if file.is_dir()]
        self.send_json(200, {"kind": "storage#objects", "items": items, "prefixes": prefixes})

    def entry(self, file):
        return {
            "kind": "storage#object",
            "bucket": "bucket",
            "name": self.name_of(file),
            "size": str(file.stat().st_size),
            "generation": str(number_of(file)),
            "updated": datetime.fromtimestamp(file.stat().st_mtime, UTC).strftime("%Y-%m-%dT%H:%M:%S.000Z"),
        }

    def fail(self, status, message):
        self.send_json(status, {"error": {"code": status, "message": message}})


if __name__ == "__main__":
    serve(Storage)
