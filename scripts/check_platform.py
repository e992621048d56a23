"""Say, before anything is downloaded, whether Swarmgate can be installed with this Python."""

import importlib.util
import platform
import sys


def version(text):
    return tuple(int(part) for part in text.split(".")[:2] if part.isdigit())


def problem():
    system, machine = platform.system(), platform.machine()
    if tuple(sys.version_info[:2]) < (3, 11):
        return (
            "Swarmgate needs Python 3.11 or later, and this is " + platform.python_version() + ".\n"
            "Install a newer one (https://www.python.org/downloads/), then: make run PYTHON=/path/to/python3"
        )
    if system == "Darwin":
        if machine != "arm64":
            return "On a Mac, Swarmgate needs Apple Silicon and an arm64 Python. On an Intel Mac, use Linux in Docker."
        if version(platform.mac_ver()[0]) < (14,):
            return "PyTorch needs macOS 14 or later. Upgrade macOS, or use Linux in Docker."
    elif system != "Linux":
        return "Swarmgate runs on Linux and macOS, not on " + system + ". On Windows, run it inside WSL2."
    elif machine not in ("x86_64", "aarch64"):
        return "Swarmgate needs a 64-bit x86 or ARM system, not " + machine + ". On ARM, install a 64-bit Linux."
    elif platform.libc_ver()[0] != "glibc" or version(platform.libc_ver()[1]) < (2, 31):
        return "Swarmgate needs glibc 2.31 or later, which Alpine lacks. Use Debian 11, Ubuntu 20.04 or newer."
    if importlib.util.find_spec("ensurepip") is None:
        return "This Python can't make virtual environments. On Debian or Ubuntu: sudo apt install python3-venv"
    return None


if __name__ == "__main__":
    sys.exit(problem())
