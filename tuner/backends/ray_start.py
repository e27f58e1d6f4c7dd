"""What a user should know before Ray starts a cluster on their behalf."""

import os
from pathlib import Path

from servetune.tuner.base.console import say


def tell_of_metadata_queries(address: str | None) -> None:
    """Ray has no switch for them. A home of its own would hide the user's caches and tokens from workers."""
    may_start_a_cluster = (address or os.environ.get("RAY_ADDRESS") or "local") == "local"
    file = Path("~/ray_bootstrap_config.yaml").expanduser()
    if may_start_a_cluster and not file.exists():
        say(
            "When Ray starts a cluster, it asks the metadata addresses of Azure, Google Cloud and AWS where "
            f"it runs. To prevent that, create {file} with the content {{}}.",
            "yellow",
        )
