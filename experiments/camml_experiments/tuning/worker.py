"""The process of one trial: `python -m camml_experiments.tuning.worker TRIAL LOCK`."""

import contextlib
import faulthandler
import json
import os
import sys
import threading
from collections.abc import Iterator

import filelock

from camml_experiments.tuning import trial

_HUNG_SECONDS = 60


def _leave_with_parent() -> None:
    os.read(0, 1)  # the parent writes nothing, so this returns when it has gone
    os._exit(1)


@contextlib.contextmanager
def _alone(lock: filelock.BaseFileLock) -> Iterator[None]:
    """Takes the device until the process ends, for only then is its memory free again."""
    lock.acquire()
    faulthandler.dump_traceback_later(_HUNG_SECONDS, exit=True)
    yield


def main() -> None:
    """Prints the trial's outcome as a line of JSON."""
    threading.Thread(target=_leave_with_parent, daemon=True).start()
    wanted, lock = trial.Trial(*json.loads(sys.argv[1])), filelock.FileLock(sys.argv[2])
    try:
        outcome = trial.run(wanted, _alone(lock))
    except Exception as error:
        outcome = {"fault": f"failed: {type(error).__name__}: {' '.join(str(error).split())[:200]}"}
    print(f"\n{json.dumps(outcome)}", flush=True)
    os._exit(0)  # tearing down a GPU context takes seconds


if __name__ == "__main__":
    main()
