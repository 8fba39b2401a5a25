"""`make run`: CAML beside its conditioned control and MAML, on the CAML paper's sinusoids."""

from collections.abc import Sequence

from camml_experiments import binaries, cli, report


def main(argv: Sequence[str]) -> None:
    """Further arguments are flags for all three runs."""
    workdirs = {method: f"runs/sinusoid/{method}" for method in ("caml", "conditioned", "maml")}
    for method, workdir in workdirs.items():
        binaries.main("sinusoid", f"--method={method}", f"--workdir={workdir}", *argv[1:])
    report.main([argv[0], "--out=runs/sinusoid", "--tasks=0", *workdirs.values()])


if __name__ == "__main__":
    cli.binary(main)()
