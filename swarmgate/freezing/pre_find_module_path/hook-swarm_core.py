"""Show PyInstaller where swarm_core is. It can't follow an editable install, such as `make install` makes."""

from pathlib import Path
from typing import Any

import swarm_core


def pre_find_module_path(api: Any) -> None:
    api.search_dirs = [str(Path(swarm_core.__file__).parent.parent)]
