"""Lets a child process mount file systems that only it can see. Linux only."""

import shutil
import subprocess
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
"""The working folder from which a child can import the harness."""
PRIVATE_MOUNTS = ["unshare", "--map-root-user", "--mount"]


def can_mount() -> bool:
    with tempfile.TemporaryDirectory() as folder:
        command = [*PRIVATE_MOUNTS, "mount", "-t", "tmpfs", "tmpfs", folder]
        return bool(shutil.which("unshare")) and subprocess.run(command, capture_output=True).returncode == 0
