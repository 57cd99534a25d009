"""`deadreckon train muzero` on five seeds, beside LightZero on the easier CartPole-v0.

Each figure covers a whole command: start-up, training, evaluation, and for us a video.
LightZero takes about ten minutes; --alone leaves it out.
"""

import argparse
import tempfile

from harness import HERE, header, measure, peer_python, row, train

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2, 3, 4])
parser.add_argument("--alone", action="store_true")
options = parser.parse_args()

with tempfile.TemporaryDirectory() as scratch:
    header("Run", "Score", "CPU-s", "Peak MB", "LightZero's time over ours")
    peer = None
    if not options.alone:
        script = HERE / "peers" / "lightzero_cartpole.py"
        peer = measure(peer_python("lightzero"), script, 0, cwd=scratch)
        row("LightZero, seed 0", "stops at 200", peer.cpu_seconds, peer.megabytes, "")
    for seed in options.seeds:
        # The cache starts empty, so the first seed pays for compiling the search.
        summary, ours = train("muzero", "--seed", seed, env={"NUMBA_CACHE_DIR": scratch})
        ratio = f"{peer.cpu_seconds / ours.cpu_seconds:.1f}x" if peer else ""
        row(f"Seed {seed}", summary["score"], ours.cpu_seconds, ours.megabytes, ratio)
