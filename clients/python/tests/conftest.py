"""Starts the wheel's own `yard` as a server with local processes. Run the tests with `.venv/bin/pytest`."""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

import marshalyard as my

YARD = Path(sys.executable).with_name("yard")


class Server:
    def __init__(self, folder):
        self.folder = folder
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.address = f"127.0.0.1:{listener.getsockname()[1]}"

    def start(self):
        with open(self.folder / "server.log", "a") as log:
            self.process = subprocess.Popen([YARD, "serve", "--listen", self.address], stdout=log, stderr=log)
        deadline = time.monotonic() + 60
        while subprocess.run([YARD, "whoami"], capture_output=True).returncode != 0:
            assert time.monotonic() < deadline, (self.folder / "server.log").read_text()
            time.sleep(0.05)

    def crash(self):
        self.process.kill()
        self.process.wait()

    def yard(self, *arguments):
        return subprocess.run([YARD, *arguments], check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


@pytest.fixture
def server(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("YARD_", "XDG_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    # The jobs get a Python that has none of this environment's packages.
    monkeypatch.setenv("PATH", f"{Path(sys.base_prefix, 'bin')}:{os.environ['PATH']}")
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    server = Server(tmp_path)
    server.start()
    yield server
    server.yard("kill", "--all", "--yes")
    server.process.terminate()
    server.process.wait()


@pytest.fixture
def client(server):
    with my.Client() as client:
        yield client
