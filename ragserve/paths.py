"""Paths as people write them."""

import os
import re
from pathlib import Path

_HOME = re.compile(r"^~[\w.-]*(?=[/\\]|$)")


def at_home(path: str | os.PathLike[str]) -> Path:
    """With `~` or `~user` spelt out. Any other name that starts so, as those of Office's lock files do, stays."""
    return Path(_HOME.sub(lambda home: os.path.expanduser(home[0]), os.fspath(path)))  # noqa: PTH111 (Path's raises)
