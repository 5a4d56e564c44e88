"""The two files through which a run talks to the outside: status.json and the stop file."""

import json
from pathlib import Path
from typing import Any

STATUS_FILE, STOP_FILE = "status.json", "STOP"


def read_status(run: Path) -> dict[str, Any]:
    """Empty if no job has got as far as training, or if the file is damaged."""
    try:
        return dict(json.loads((run / STATUS_FILE).read_text()))
    except (FileNotFoundError, ValueError, TypeError):
        return {}
