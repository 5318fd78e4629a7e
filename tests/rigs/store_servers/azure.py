"""A mock of Azure Blob Storage with one container, written from what azure-storage-blob sends and expects."""

from email.utils import formatdate
from xml.sax.saxutils import escape

from tests.rigs.store_servers.mock import Mock, number_of, serve

CONTAINER = "/account/container"


class Blobs(Mock):
    def answer(self, path, query):
        if not self.headers.get("Authorization", "").startswith("SharedKey account:"):
            return self.fail(403, "AuthenticationFailed")
        if query.get("comp") == "list":
            return self.listing(query.get("prefix", ""))
        if path == CONTAINER:
            return self.send(200, headers={"ETag": '"0x1"', "Last-Modified": formatdate(0, usegmt=True)})
        file = self.root / path.removeprefix(f"{CONTAINER}/")
        if not file.is_file():
            return self.fail(404, "BlobNotFound")
        if self.headers.get("If-Match", etag(file)) != etag(file):
            return self.fail(412, "ConditionNotMet")
        headers = {"ETag": etag(file), "Last-Modified": modified(file), "x-ms-blob-type": "BlockBlob"}
        if self.command == "HEAD":
            return self.send(200, headers={**headers, "Content-Length": file.stat().st_size})
        return self.send_file(file, headers, "x-ms-range")

    def listing(self, prefix):
        entries = "".join(self.entry(file) for file in self.below(prefix))
        page = f"""<?xml version="1.0" encoding="utf-8"?>
            <EnumerationResults ServiceEndpoint="http://{self.headers["Host"]}/account" ContainerName="container">
            <Prefix>{escape(prefix)}</Prefix><Blobs>{entries}</Blobs><NextMarker/></EnumerationResults>"""
        self.send(200, page.encode(), {"Content-Type": "application/xml"})

    def entry(self, file):
        name = escape(self.name_of(file))
        if file.is_dir():
            return f"<BlobPrefix><Name>{name}/</Name></BlobPrefix>"
        return f"""<Blob><Name>{name}</Name><Properties>
            <Last-Modified>{modified(file)}</Last-Modified>
            <Etag>{etag(file).strip('"')}</Etag>
            <Content-Length>{file.stat().st_size}</Content-Length>
            <BlobType>BlockBlob</BlobType>
            </Properties><Metadata/></Blob>"""

    def fail(self, status, code):
        page = f'<?xml version="1.0" encoding="utf-8"?><Error><Code>{code}</Code><Message>{code}</Message></Error>'
        self.send(status, page.encode(), {"Content-Type": "application/xml", "x-ms-error-code": code})


def etag(file):
    return f'"0x{number_of(file):X}"'


def modified(file):
    return formatdate(file.stat().st_mtime, usegmt=True)


if __name__ == "__main__":
    serve(Blobs)
