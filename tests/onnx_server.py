"""Run an ONNX export's serve.py on a free loopback port."""

import json
import socket
import subprocess
import sys
from contextlib import contextmanager
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

from tests.support import wait_for


@contextmanager
def serving(exported):
    """Yield a function that sends a request, and returns the status and the JSON of the response."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def ask(body=None, path="predict"):
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        try:
            with build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}/{path}", data, 60) as response:
                return response.status, json.load(response)
        except HTTPError as error:
            return error.code, json.load(error)

    log = exported.parent / "log.txt"
    with log.open("w") as file:
        command = [sys.executable, "-B", exported / "serve.py", "--port", str(port)]
        with subprocess.Popen(command, stdout=file, stderr=file) as server:
            try:
                wait_for(lambda: f"running on http://127.0.0.1:{port}" in log.read_text())
                yield ask
            finally:
                server.terminate()
