"""Run pages of the manual, and save each figure that follows a block of code.

uv run docs/make_figures.py docs/effects.md
"""

import contextlib
import re
import sys
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt

BLOCK = re.compile(r"(?ms)^```python\n(.*?)^```\n(?:\n!\[[^\]]*\]\(([^)]+)\))?")

if __name__ == "__main__":
    plt.switch_backend("Agg")
    plt.rcParams["figure.figsize"] = 8, 3.6
    for page in [Path(name).resolve() for name in sys.argv[1:]]:
        namespace = {"__name__": "__main__"}
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            for code, figure in BLOCK.findall(page.read_text(encoding="utf-8")):
                exec(code, namespace)
                if figure and plt.get_fignums():
                    plt.savefig(page.parent / figure, dpi=90)
                plt.close("all")
