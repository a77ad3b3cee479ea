"""Running a page in headless Chromium, on its software renderer."""

import html
import json
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

_FLAGS = (
    *("--headless", "--use-angle=swiftshader", "--enable-unsafe-swiftshader"),
    *("--allow-file-access-from-files", "--no-first-run", "--disable-sync", "--disable-quic"),
    *("--disable-background-networking", "--disable-component-update", "--disable-gpu-watchdog"),
)
_PAGE = """<!doctype html><meta charset="utf-8"><pre id="result"></pre>
<script>
  const report = (value) => (document.getElementById("result").textContent = JSON.stringify(value));
  onerror = (error) => report({{ error }});
</script>
{scripts}<script type="module">{code}</script>
"""


def find() -> str | None:
    names = ("chromium", "chromium-browser", "google-chrome")
    return next(filter(None, map(shutil.which, names)), None)


def load(page: Path, *flags: str) -> str:
    """The page's markup once its scripts have run."""
    if (browser := find()) is None:
        raise ValueError("this needs Chromium on the PATH; Debian's package is chromium")
    # Chromium refuses to start its sandbox as root.
    root = ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        command = [browser, *_FLAGS, *root, *flags, f"--user-data-dir={profile}", "--dump-dom"]
        done = subprocess.run(
            [*command, page.resolve().as_uri()], capture_output=True, encoding="utf-8", timeout=600
        )
    if done.returncode:
        raise RuntimeError(f"Chromium stopped with status {done.returncode}: {done.stderr[-500:]}")
    return done.stdout


def evaluate(folder: Path, code: str, scripts: tuple[Path, ...] = ()) -> Any:
    """What a module, which may import from `folder`, passes to `report` without awaiting."""
    tags = "".join(f'<script src="{html.escape(s.resolve().as_uri())}"></script>' for s in scripts)
    (page := folder / "evaluate.html").write_text(_PAGE.format(scripts=tags, code=code), "utf-8")
    found = re.search(r'<pre id="result">(.*?)</pre>', load(page), re.S)
    result = json.loads(html.unescape(found[1])) if found and found[1] else {"error": "no result"}
    if isinstance(result, dict) and "error" in result:
        raise RuntimeError(f"in Chromium: {result['error']}")
    return result
