"""Say, before anything is downloaded, whether Swarmgate can be installed with this Python."""

import importlib.util
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from swarmgate.platforms import platform_problem


def problem():
    if not platform_problem() and importlib.util.find_spec("ensurepip") is None:
        return "This Python can't make virtual environments. On Debian or Ubuntu: sudo apt install python3-venv"
    return platform_problem() or None


if __name__ == "__main__":
    sys.exit(problem())
