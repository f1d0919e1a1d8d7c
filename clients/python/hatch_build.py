"""Adds the generated protobuf messages and the `yard` program to the wheel.

The program is the file that YARD_PROGRAM names. Without that variable, Cargo builds it.
"""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from packaging.tags import platform_tags

PROJECT = Path(__file__).resolve().parent
REPOSITORY = PROJECT.parent.parent


def generate_messages() -> None:
    """Writes the package `marshalyard.v1`."""
    protos = REPOSITORY / "proto"
    flags = [f"--proto_path={protos}", f"--python_out={PROJECT}", f"--pyi_out={PROJECT}"]
    files = sorted(protos.glob("marshalyard/v1/*.proto"))
    subprocess.run([sys.executable, "-m", "grpc_tools.protoc", *flags, *files], check=True)
    (PROJECT / "marshalyard/v1/__init__.py").touch()


def build_yard() -> str:
    """Builds `yard` for release, and returns the program's path."""
    command = ["cargo", "build", "--locked", "--release", "--bin", "yard", "--message-format=json-render-diagnostics"]
    output = subprocess.run(command, cwd=REPOSITORY, check=True, stdout=subprocess.PIPE).stdout
    programs: list[str] = [path for line in output.splitlines() if (path := json.loads(line).get("executable"))]
    return programs[-1]


class WheelContents(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        generate_messages()
        build_data["artifacts"].append("marshalyard/v1")
        build_data["shared_scripts"][os.environ.get("YARD_PROGRAM") or build_yard()] = "yard"

        # On Linux, the tag says that the program needs at least this machine's glibc.
        platform = next(tag for tag in platform_tags() if not tag.startswith("linux_"))
        build_data["tag"] = f"py3-none-{platform}"
        build_data["pure_python"] = False
