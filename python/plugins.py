"""Python files that define custom operators. This module imports no compiler."""

import runpy
from pathlib import Path

from kpad.errors import Error

# One random token for each operator that this process has defined. They are part of a cache entry's
# key, since nothing can tell whether the Python code behind an operator is what it was last time.
OPERATOR_TOKENS: list[str] = []


def load_plugin(path: Path) -> None:
    if not path.is_file():
        raise Error(f"{path}: there is no such plug-in file")
    try:
        runpy.run_path(str(path), run_name="kpad_plugin")
    except Exception as failure:  # it is the user's code
        raise Error(f"{path}: the plug-in failed: {type(failure).__name__}: {failure}") from failure
