"""What every console script shares: help, messages, Ctrl-C, and one line for a fault."""

import contextlib
import logging
import os
import signal
import socket
import sys
import textwrap
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TextIO

import tqdm
from absl import flags

_FAULTS = flags.Error, ValueError, OSError, ImportError, FloatingPointError, MemoryError
_LONGEST_SILENCE = 4.0  # seconds


def _describe(flag: flags.Flag) -> str:
    if flag.boolean:
        name = f"--[no]{flag.name}"
        default = {True: "on", False: "off", None: ""}[flag.default]
    else:
        name = f"--{flag.name}"
        default = "" if flag.default in (None, "") else str(flag.default)
    text = f"{name}: {flag.help}" + (f" Default: {default}." if default else "")
    return textwrap.fill(text, 100, initial_indent="  ", subsequent_indent="      ")


def parse(
    values: flags.FlagValues,
    argv: Sequence[str],
    usage: str,
    positional: bool = False,
    groups: Mapping[str, Sequence[str]] | None = None,
) -> list[str]:
    """Parses the command line into `values`, and returns the positional arguments.

    `--help` prints `usage`, which should open with an example, and then the flags under the
    headings of `groups`.
    """
    if {"--help", "-h", "--helpfull", "--helpshort"} & {*argv[1:]}:
        print(usage.strip())
        for heading, names in (groups or {"Flags": list(values)}).items():
            print(f"\n{heading}:", *(_describe(values[name]) for name in names), sep="\n")
        raise SystemExit(0)
    rest = values(list(argv))[1:]
    if rest and not positional:
        raise ValueError(f"unexpected argument {rest[0]!r}: flags are written --name=value")
    return rest


def _log_to_terminal() -> None:
    """Shows this project's messages, without those of the libraries beneath it."""
    for name in "camml_jax", "camml_experiments":
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [logging.StreamHandler()], False
        logger.setLevel(logging.INFO)


@contextlib.contextmanager
def _prompt_interrupts() -> Iterator[None]:
    """Exits at once on Ctrl-C, unless a training loop has taken the signal over to save first.

    Python's own handler must wait for the compiler to return, so a thread listens instead.
    """
    listener, alarm = socket.socketpair()
    alarm.setblocking(False)

    def leave(number: int, frame: object = None) -> None:
        os._exit(128 + number)

    def listen() -> None:
        with listener:
            while received := listener.recv(1):
                if received[0] == signal.SIGINT and signal.getsignal(signal.SIGINT) == leave:
                    os._exit(128 + signal.SIGINT)

    threading.Thread(target=listen, daemon=True).start()
    handler, wakeup = signal.signal(signal.SIGINT, leave), signal.set_wakeup_fd(alarm.fileno())
    try:
        yield
    finally:
        signal.set_wakeup_fd(wakeup)
        signal.signal(signal.SIGINT, handler)
        alarm.close()


class _Watched:
    """A stream that notes when it was last written to."""

    def __init__(self, stream: TextIO) -> None:
        self._stream, self.written_at = stream, time.monotonic()

    def write(self, text: str) -> int:
        self.written_at = time.monotonic()
        return self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextlib.contextmanager
def _signs_of_life() -> Iterator[None]:
    """Breaks any long silence, such as the compiler's."""
    stream: Any = _Watched(sys.stderr)
    began, done = time.monotonic(), threading.Event()

    def watch() -> None:
        while not done.wait(_LONGEST_SILENCE / 8):
            if time.monotonic() - stream.written_at > _LONGEST_SILENCE:
                tqdm.tqdm.write(f"Still working, after {time.monotonic() - began:.0f} s.", stream)

    threading.Thread(target=watch, daemon=True).start()
    with contextlib.redirect_stderr(stream):
        try:
            yield
        finally:
            done.set()


def binary(main: Callable[[Sequence[str]], Any]) -> Callable[[], None]:
    """Makes a console script. Set `CAMML_TRACEBACK=1` to see where an error came from."""

    def run() -> None:
        try:
            with _prompt_interrupts(), _signs_of_life():
                _log_to_terminal()
                main(sys.argv)
        except Exception as error:
            expected = isinstance(error, _FAULTS) or "RESOURCE_EXHAUSTED" in str(error)
            if os.environ.get("CAMML_TRACEBACK") or not expected:
                raise
            sys.exit(f"error: {' '.join(str(error).split())}")

    return run
