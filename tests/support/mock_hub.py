"""As much of the Hugging Face Hub as downloading a file needs, on 127.0.0.1."""

import hashlib
import http.server
import threading
from pathlib import Path
from urllib.parse import unquote

COMMIT = "1234567890" * 4


class Hub(http.server.ThreadingHTTPServer):
    """Serves the folders in `repositories`, by name, and keeps the path of each request."""

    def __init__(self, repositories):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.repositories, self.requests = repositories, []
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    @property
    def environment(self):
        """The variables that send a new process here, with an empty cache and no token."""
        home = Path("hub-home").absolute()
        return {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HOME": str(home),
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
            "HF_HUB_OFFLINE": "0",
            "no_proxy": "127.0.0.1",
        }

    def __exit__(self, *exception):
        self.shutdown()
        super().__exit__(*exception)


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        name, _, rest = unquote(self.path[1:]).partition("/resolve/")
        revision, _, file = rest.partition("/")
        if name not in self.server.repositories:
            self._answer(404, {"X-Error-Code": "RepoNotFound"})
        elif revision not in ("main", "v1", COMMIT):
            self._answer(404, {"X-Error-Code": "RevisionNotFound"})
        elif not (path := Path(self.server.repositories[name], file)).is_file():
            self._answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT})
        else:
            content = path.read_bytes()
            tag = f'"{hashlib.sha256(content).hexdigest()}"'
            self._answer(200, {"X-Repo-Commit": COMMIT, "ETag": tag}, content)

    do_HEAD = do_GET

    def _answer(self, status, headers, content=b""):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(content)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *_):
        pass
