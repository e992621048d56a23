"""What this machine, or the container on it, allows a node."""

import contextlib
import hmac
import os
import resource
import socket
import sys
import uuid
from pathlib import Path

import psutil

CGROUPS = Path("/sys/fs/cgroup")
OPEN_FILES = 65536


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = [int(words[0]) // int(words[1]) for words in _limits("cpu.max")]
    return max(1, min([cores, *quotas]))


def usable_memory() -> int:
    memory = psutil.virtual_memory()
    # macOS counts little as available that it would gladly give up, and its GPU gets about this share.
    share = memory.total * 3 // 4 if sys.platform == "darwin" else memory.available * 9 // 10
    return min([share, *(int(words[0]) for words in _limits("memory.max") + _limits("memory/memory.limit_in_bytes"))])


def raise_open_file_limit() -> None:
    """Every link is a socket, and macOS starts at 256."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in (OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, OPEN_FILES), 10240):
        with contextlib.suppress(ValueError, OSError):
            if 0 <= soft < wanted:
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            return


def _limits(name: str) -> list[list[str]]:
    """The numbers in this file of our control group and those above it."""
    own = Path()
    with contextlib.suppress(OSError):
        own = Path(Path("/proc/self/cgroup").read_text().rpartition("0::/")[2].strip())
    found = []
    for group in (own, *own.parents):
        with contextlib.suppress(OSError):
            found.append((CGROUPS / group / name).read_text().split())
    return [words for words in found if words and words[0].isdigit()]


def machine_id(device: str, salt: bytes) -> str:
    """The same for servers that compute on the same cores or GPU. It tells outsiders nothing."""
    boot = Path("/proc/sys/kernel/random/boot_id")  # Containers on one host share it.
    name = boot.read_text() if boot.exists() else f"{socket.gethostname()} {uuid.getnode()}"
    return hmac.digest(salt, f"{name} {device}".encode(), "sha256").hex()[:16]
