"""Timing a whole `tiepoint` process."""

import os
import subprocess
import sys
import time


def run_command(*arguments, **environment):
    """Seconds, peak MB and standard error of a command that must succeed."""
    command = [sys.executable, "-m", "tiepoint", *map(str, arguments)]
    # A child's peak starts at its parent's, so a small process stands between.
    watcher = "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True)"
    watcher += "; print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-S", "-c", watcher, *command],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        check=True,
    )
    return time.perf_counter() - start, int(done.stdout.split()[-1]) / 1024, done.stderr.strip()
