"""A stand-in for the Hub on loopback, with what its client needs to download one dataset."""

import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "da7a" + "0" * 36


@contextlib.contextmanager
def serving(name, files):
    """Gives its address. `files` has the dataset's texts by their paths."""
    digests = {path: hashlib.sha1(text.encode()).hexdigest() for path, text in files.items()}
    tree = [{"type": "file", "path": path, "size": len(text), "oid": digests[path]} for path, text in files.items()]

    class Handler(BaseHTTPRequestHandler):
        def log_message(self, *arguments):
            pass

        def do_HEAD(self):
            route = self.path.partition("?")[0]
            path = route.partition("/resolve/")[2].partition("/")[2]
            body = files[path] if path else json.dumps(tree if "/tree/" in route else {"id": name, "sha": COMMIT})
            self.send_response(200)
            headers = {"X-Repo-Commit": COMMIT, "ETag": f'"{digests.get(path)}"', "Content-Length": len(body)}
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD().encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
