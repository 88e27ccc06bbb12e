"""Measures Quench beside PyTorch. docs/benchmarks.md describes the method."""

import argparse
import os
import platform
import sys
from pathlib import Path

import torch

from bench import accuracy, cpu, shapes, speed, tensorrt
from bench.cases import select
from bench.export import EXPORTERS
from bench.report import Report
from bench.session import Session
from bench.store import Store

_INT8 = ("resnet50-1", "minilm-1")


def _positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def _parser() -> argparse.ArgumentParser:
    common = argparse.ArgumentParser(add_help=False)
    option = common.add_argument
    option("--device", choices=("cuda", "cpu"), help="default: the GPU, if there is one")
    option("--small", action="store_true", help="use the models' small forms")
    option("--exporter", choices=EXPORTERS, default=EXPORTERS[0])
    option("--work", type=Path, default=Path("build/bench"), help="for models, caches and logs")
    option("--json", type=Path, help="default: COMMAND.json in the work folder")
    option("--jobs", type=_positive, help="jobs at once (default: two for each core)")
    option("--effort", type=int, help="how hard Quench tunes (default: its own default)")
    option("--timeout", type=_positive, default=300, help="seconds allowed to any one step")

    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    cases = "groups (ten, modern, general, cpu, all), workloads, or patterns such as 'reid-*'"

    option = commands.add_parser("speed", parents=[common], help="time the cases").add_argument
    option("cases", nargs="*", default=["ten"], help=cases)
    option("--no-peer", action="store_true", help="time Quench alone")
    option("--tensorrt", metavar="MODULE", help="fills those columns (default: NVIDIA's, if any)")
    option("--max-autotune", action="store_true", help="compile the decoder step in that mode")
    option("--static", action="store_true", help="build for each case's exact shapes")
    option("--warm", action="store_true", help="keep Quench's caches from the last run")
    option("--builds", type=_positive, default=1, help="builds at once; over 1 disturbs tuning")
    option("--replays", type=_positive, default=0, help="calls that must give the same bits")
    option("--profiles", type=Path, metavar="DIR", help="write each case's time per step there")

    summary = "compare with exact float32 at several precisions and shapes"
    option = commands.add_parser("accuracy", parents=[common], help=summary).add_argument
    option("cases", nargs="*", default=["ten"], help=cases)
    option("--precision", action="append", choices=accuracy.PRECISIONS, help="default: all")

    summary = "time calls whose shapes keep changing, and measure memory"
    option = commands.add_parser("shapes", parents=[common], help=summary).add_argument
    option("cases", nargs="*", default=list(shapes.LENGTHS), help=" or ".join(shapes.LENGTHS))

    summary = "time the CPU back end beside ONNX Runtime and OpenVINO"
    option = commands.add_parser("cpu", parents=[common], help=summary).add_argument
    option("cases", nargs="*", help=f"{cases}. Default: cpu, or with --int8 {' and '.join(_INT8)}")
    option("--int8", action="store_true", help="time files from ONNX Runtime's quantizers")
    option(
        "--threads", type=_positive, default=len(os.sched_getaffinity(0)), help="for each runtime"
    )
    option("--rounds", type=_positive, default=7, help="turns that each runtime takes")
    option("--cpu-time", action="store_true", help="for one thread on a busy machine")
    return parser


def main() -> int:
    parser = _parser()
    args = parser.parse_args()
    if args.command == "cpu" and not args.cases:
        args.cases = _INT8 if args.int8 else ["cpu"]
    try:
        cases = select(args.cases)
    except ValueError as error:
        parser.error(str(error))
    workloads = list(dict.fromkeys(case.workload for case in cases))
    if args.command == "shapes" and not set(workloads) <= set(shapes.LENGTHS):
        parser.error(f"shapes measures only {' and '.join(shapes.LENGTHS)}")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU. Use --device cpu")

    if args.command == "cpu":
        args.device = "cpu"
    device = args.device or ("cuda" if torch.cuda.is_available() else "cpu")
    store = Store(args.work.resolve(), args.small, args.exporter, device)
    hardware = torch.cuda.get_device_name() if device == "cuda" else f"{platform.machine()} CPU"
    context = {"command": sys.argv[1:], "hardware": hardware, "torch": torch.__version__}
    report = Report(args.json or args.work / f"{args.command}.json", context)

    jobs = args.jobs or 2 * (os.cpu_count() or 1)
    with Session(store, jobs, args.timeout) as session:
        session.say(f"{hardware}, PyTorch {torch.__version__}")
        if args.command == "accuracy":
            precisions = args.precision or accuracy.PRECISIONS
            accuracy.run(session, workloads, precisions, args.effort, report)
        elif args.command == "cpu":
            settings = cpu.Options(args.threads, args.rounds, args.cpu_time, args.int8, jobs)
            cpu.run(session, cases, settings, report)
        elif args.command == "shapes":
            shapes.run(session, workloads, args.effort, report)
        else:
            compares = device == "cuda" and not args.no_peer and tensorrt.nvidias_is_installed()
            options = speed.Options(
                peer=not args.no_peer,
                tensorrt=args.tensorrt or ("tensorrt" if compares else None),
                max_autotune=args.max_autotune,
                static=args.static,
                warm=args.warm,
                builds=args.builds,
                replays=args.replays,
                effort=args.effort,
                profiles=args.profiles,
            )
            speed.run(session, cases, options, report)
        session.say("done")
    return 0 if report.passed else 1


if __name__ == "__main__":
    sys.exit(main())
