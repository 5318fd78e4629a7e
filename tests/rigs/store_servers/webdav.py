"""WsgiDAV, which notes each request in `requests.log`."""

import sys

from cheroot import wsgi
from wsgidav.fs_dav_provider import FileResource
from wsgidav.wsgidav_app import WsgiDAVApp

from tests.rigs.proxy import HOST
from tests.rigs.stores import PASSWORD, USER


def main(folder, port, *lacking):
    def noting(environ, start_response):
        with open(f"{folder}/requests.log", "a") as log:
            print(environ["REQUEST_METHOD"], file=log)
        return app(environ, start_response)

    if "ETag" in lacking:
        FileResource.get_etag = lambda self: None
        FileResource.support_etag = lambda self: False
    app = WsgiDAVApp(
        {
            "provider_mapping": {"/dav": f"{folder}/files"},
            "simple_dc": {"user_mapping": {"*": {USER: {"password": PASSWORD}}}},
            "http_authenticator": {"accept_digest": False, "default_to_digest": False},
            "block_size": 256 << 10,
            "verbose": 1,
        }
    )
    wsgi.Server((HOST, int(port)), noting, request_queue_size=128).safe_start()


if __name__ == "__main__":
    main(*sys.argv[1:])
