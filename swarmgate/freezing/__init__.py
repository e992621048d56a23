"""PyInstaller's hooks for these packages. It finds them through an entry point in pyproject.toml."""

from pathlib import Path


def hook_folders() -> list[str]:
    return [str(Path(__file__).parent)]
