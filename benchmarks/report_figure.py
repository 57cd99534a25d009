"""Makes docs/images/report.png: a real sweep, its report, and a screenshot of the page's top.

It needs Chromium on PATH. Repeating it continues the sweep.
"""

import argparse
import os
import shutil
import sys
import tempfile
from pathlib import Path

from harness import HERE, measure

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--dir", type=Path, default=Path("runs/dqn-cartpole"))
options = parser.parse_args()
if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
    raise SystemExit("Chromium is not on PATH.")

deadreckon = sys.executable, "-m", "deadreckon"
sweep = "sweep dqn --seeds 0 1 2 3 4 --grid return_steps=1,3,10 --eval-every 2000 --no-video"
measure(*deadreckon, *sweep.split(), "--dir", options.dir)
with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
    page, title = Path(scratch, "report.html"), "How many steps should DQN's returns have?"
    print(measure(*deadreckon, "report", options.dir, "--out", page, "--title", title).output)
    measure(
        chromium,
        *["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0),
        *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
        *("--disable-background-networking", "--disable-component-update", "--hide-scrollbars"),
        "--host-resolver-rules=MAP * ~NOTFOUND",
        f"--user-data-dir={Path(scratch, 'profile')}",
        "--window-size=1120,1062",
        "--force-device-scale-factor=1.5",
        f"--screenshot={HERE.parent / 'docs' / 'images' / 'report.png'}",
        page.as_uri(),
    )
