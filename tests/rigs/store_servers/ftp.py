"""pyftpdlib, which notes each command in `requests.log` and obeys the file `fault` once.

Data connections do not pass the proxy, so their faults are made here.
"""

import sys
from pathlib import Path

from pyftpdlib.authorizers import DummyAuthorizer
from pyftpdlib.handlers import FTPHandler
from pyftpdlib.servers import FTPServer

from tests.rigs.proxy import HOST
from tests.rigs.stores import PASSWORD, USER


class Handler(FTPHandler):
    auth_failed_timeout = 0.001
    folder: Path

    def pre_process_command(self, line, cmd, arg):
        with (self.folder / "requests.log").open("a") as log:
            print(cmd, file=log)
        super().pre_process_command(line, cmd, arg)

    def ftp_RETR(self, file):
        fault = self.folder / "fault"
        if not fault.exists():
            return super().ftp_RETR(file)
        kind = fault.read_text()
        fault.unlink()
        if kind == "cut":
            return self.push_dtp_data(Path(file).read_bytes()[:1000], cmd="RETR")
        return self.respond(kind)


def main(folder, port, *lacking):
    Handler.folder = Path(folder)
    Handler.authorizer = DummyAuthorizer()
    Handler.authorizer.add_user(USER, PASSWORD, f"{folder}/files")
    Handler.proto_cmds = {name: rules for name, rules in Handler.proto_cmds.items() if name not in lacking}
    FTPServer((HOST, int(port)), Handler).serve_forever()


if __name__ == "__main__":
    main(*sys.argv[1:])
