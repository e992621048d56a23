"""Settings for the whole suite. They are made before any library reads its environment."""

import os
from pathlib import Path

from hypothesis import settings

for name in [name for name in os.environ if name.startswith("SWARMGATE_")]:
    del os.environ[name]
# Kept between runs, for its compiled kernels and downloaded tensors.
os.environ["SWARMGATE_HOME"] = str(Path(__file__).parent.parent / ".cache" / "test-home")
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=150)
settings.load_profile("seeded")
