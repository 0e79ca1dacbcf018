"""A web server on loopback whose habits a test sets, and an environment that leads no client anywhere else."""

import contextlib
import http.server
import os
import re
import threading
import zlib

TABLE = ("a,b,label\n" + "".join(f"{row % 7 - 3},{row % 5},{'ny'[row % 7 > 3]}\n" for row in range(200))).encode()


def environment(home, **variables):
    """No proxy, no keys of the machine's own, and no looking for an instance's metadata."""
    foreign = re.compile("AWS_|AZURE_|GOOGLE_|HF_|.*_PROXY$", re.IGNORECASE)
    kept = {name: value for name, value in os.environ.items() if not foreign.match(name)}
    return kept | {"HOME": str(home), "AWS_EC2_METADATA_DISABLED": "true"} | variables


class Handler(http.server.BaseHTTPRequestHandler):
    """Serves `server.files` by their paths as they are sent, with ranges. HEAD is not implemented."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def answer(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            if value is not None:
                self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def send_file(self, body, headers=None):
        headers = {"ETag": f'"{zlib.crc32(body)}"'} | (headers or {})
        if not (wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))):
            return self.answer(200, body, headers)
        first, last = int(wanted[1]), min(int(wanted[2] or len(body)), len(body) - 1)
        if first > last:
            return self.answer(416)
        self.answer(206, body[first : last + 1], headers | {"Content-Range": f"bytes {first}-{last}/{len(body)}"})

    def refuse(self, status):
        """As real servers do, it quotes the request."""
        self.answer(status, f"<Error><Code>Refused</Code>{self.path} {self.headers}</Error>".encode())

    def serve(self):
        body = self.server.files.get(self.path.partition("?")[0])
        self.refuse(404) if body is None else self.send_file(body)

    def do_GET(self):
        self.server.requests.append((self.path, self.headers))
        with contextlib.suppress(ConnectionError):
            self.server.serve(self)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(files=None, serve=Handler.serve, handler=Handler):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.files, server.serve, server.requests = files or {}, serve, []
        server.host = f"127.0.0.1:{server.server_port}"
        server.url = f"http://{server.host}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
