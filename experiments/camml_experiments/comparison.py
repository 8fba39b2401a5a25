"""`make run`: CAML beside its controls, on the CAML paper's sinusoids and on distances."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence

from camml_experiments import binaries, cli, report

_METHODS = {"sinusoid": ("caml", "conditioned", "maml"), "distances": ("caml", "fixed", "control")}


def _compare(kind: str, flags: Sequence[str]) -> None:
    workdirs = {method: f"runs/{kind}/{method}" for method in _METHODS[kind]}
    for method, workdir in workdirs.items():
        binaries.main(kind, f"--method={method}", f"--workdir={workdir}", *flags)
    report.main(["camml-report", f"--out=runs/{kind}", "--tasks=0", *workdirs.values()])


def main(argv: Sequence[str]) -> None:
    """The first argument may name one of the two problems. The rest are flags for every run."""
    if argv[1:] and argv[1] in _METHODS:
        return _compare(argv[1], argv[2:])
    # Compiling keeps only one core busy, so the distances run meanwhile, and print afterwards.
    command = [sys.executable, "-m", "camml_experiments.comparison", "distances", *argv[1:]]
    quiet = os.environ | {"TQDM_DISABLE": "1"}
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as output:
        with subprocess.Popen(command, stdout=output, stderr=output, env=quiet) as child:
            try:
                _compare("sinusoid", argv[1:])
                print("\nDistance completion, on generated graphs:", flush=True)
                child.wait()
            finally:
                child.terminate()
        output.seek(0)
        print(output.read(), end="")
    if child.returncode:
        sys.exit(child.returncode)


if __name__ == "__main__":
    cli.binary(main)()
