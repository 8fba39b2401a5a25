"""Runs each trial in a process of its own, because a bad kernel can abort or hang its process."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

import psutil

from camml_experiments.tuning.trial import Trial

Outcome = dict[str, Any]
WORKER = sys.executable, "-m", "camml_experiments.tuning.worker"
_WORKER_BYTES = 4 * 2**30  # of the host's memory
_MOST_WORKERS = 14  # each holds a context on the GPU


def capacity() -> int:
    """Returns how many trials this host can compile side by side."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1
    return max(min(cores, psutil.virtual_memory().available // _WORKER_BYTES, _MOST_WORKERS), 1)


def outcomes(
    trials: Sequence[Trial], lock: Path, deadline: float, workers: int
) -> Iterator[tuple[Trial, Outcome]]:
    """Yields each trial that ends before the deadline, a time on the monotonic clock."""
    lifeline, held = os.pipe()  # closing it ends every worker, however this process ends

    def attempt(trial: Trial) -> Outcome | None:
        if (left := deadline - time.monotonic()) <= 0:
            return None
        try:
            ended = subprocess.run(
                [*WORKER, json.dumps(trial), str(lock)],
                stdin=lifeline,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=left,
                env=os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"},
            )
        except subprocess.TimeoutExpired:
            return None
        if ended.returncode == 0:
            return json.loads(ended.stdout.splitlines()[-1])
        if "Timeout (" in ended.stderr:  # the words of the worker's watchdog
            return {"fault": "hung"}
        last_words = " ".join(ended.stderr.strip().splitlines()[-1:])[:200]
        return {"fault": f"aborted with status {ended.returncode} {last_words}".strip()}

    threads = ThreadPoolExecutor(workers)
    try:
        running = {threads.submit(attempt, trial): trial for trial in trials}
        for future in as_completed(running):
            if (outcome := future.result()) is not None:
                yield running[future], outcome
    finally:
        os.close(held)
        threads.shutdown(cancel_futures=True)
        os.close(lifeline)
