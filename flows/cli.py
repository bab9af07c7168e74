"""The `grpoflow` command. Each subcommand imports what it needs only when it runs."""

import argparse
import importlib
import io
import os
import signal
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from types import FrameType
from typing import Any

from checkpoints.versions import own_version
from flows.exiting import exit_with
from flows.terminal import open_missing_streams, say
from gpu.processes.garbage import collect_seldom
from gpu.processes.variables import NO_TELEMETRY
from grpo.errors import BadInput, Paused, PermanentError, Unavailable


def program() -> None:
    collect_seldom()
    exit_with(main())


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    parsed, rest = parser.parse_known_args(argv)
    arguments = vars(parsed)
    if rest and ("overrides" not in arguments or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    arguments |= {"overrides": arguments["overrides"] + rest} if rest else {}  # Those that follow an option.
    status, message = outcome_of(lambda: run_command(arguments.pop("command"), arguments))
    if message:
        say(f"grpoflow: {message}", file=sys.stderr)
    return status


def run_command(name: str, arguments: dict[str, Any]) -> int:
    return importlib.import_module(f"flows.commands.{name}").main(**arguments) or 0


def outcome_of(command: Callable[[], int]) -> tuple[int, str]:
    """Sets this process up, and runs the command. Returns its exit status, with a message if it has failed."""
    os.environ.update(NO_TELEMETRY)
    warnings.filterwarnings("ignore", "Failed to create the Prefect home directory")  # A run keeps nothing there.
    open_missing_streams()
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):  # A model can write what the terminal's encoding cannot.
        sys.stdout.reconfigure(errors="backslashreplace")
    signal.signal(signal.SIGTERM, _interrupt)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As it is under `nohup`.
        signal.signal(signal.SIGHUP, _hang_up)
    try:
        return command(), ""
    except (PermanentError, Unavailable) as fault:
        return 2 if isinstance(fault, BadInput) else 1, "\n".join([str(fault), *getattr(fault, "__notes__", ())])
    except Paused as pause:
        return os.EX_TEMPFAIL, str(pause)
    except KeyboardInterrupt:
        return 1, "Interrupted. The same command goes on from here."


def _interrupt(number: int, frame: FrameType | None) -> None:
    raise KeyboardInterrupt


def _hang_up(number: int, frame: FrameType | None) -> None:
    signal.signal(number, signal.SIG_IGN)  # It comes from the kernel and again from the shell.
    raise KeyboardInterrupt


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="grpoflow", description="Post-trains a language model with GRPO.")
    parser.add_argument("--version", action="version", version=f"grpoflow {own_version()}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, text: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=text, description=text)

    for sub in (
        command("run", "Train. The same command again resumes."),
        command(
            "eval", "Evaluate a recipe's model or a checkpoint, without a trainer. The same command again resumes."
        ),
        command(
            "check", "Validate a recipe, try its rewards and print its plan. It loads no weights and starts no server."
        ),
    ):
        sub.add_argument(
            "recipe", metavar="RECIPE", help="a YAML file, or a built-in name: quickstart, gsm8k, qwen3-235b"
        )
        sub.add_argument("overrides", metavar="OVERRIDE", nargs="*", help="dotted.key=value")

    sub = command("resume", "Go on with a run folder and the settings stored in it, wherever it now is.")
    sub.add_argument("run", metavar="RUN", type=Path, help="a run folder")
    sub.add_argument("overrides", metavar="OVERRIDE", nargs="*", help="dotted.key=value, such as steps=400")

    sub = command("doctor", "Try this machine, or a recipe's cluster, with a tiny random model and no download.")
    sub.add_argument("recipe", metavar="RECIPE", nargs="?", help="default: all GPUs of this machine")
    sub.add_argument("overrides", metavar="OVERRIDE", nargs="*", help="dotted.key=value")
    sub.add_argument("--json", dest="as_json", action="store_true", help="print the results as one JSON object")
    sub.add_argument("--time-limit", type=float, metavar="SECONDS", help="for each check (default: 60 to 300)")

    sub = command("status", "Show where a run stands and why it stopped, or compare several.")
    sub.add_argument("runs", metavar="RUN", type=Path, nargs="+", help="a run folder")

    sub = command("view", "Write a page for reading samples and comparing curves, which opens offline.")
    sub.add_argument("runs", metavar="RUN", type=Path, nargs="+", help="a run folder; the page goes into the first")

    samples = command("samples", "Show a step's prompts, completions and rewards.")
    rescore = command("rescore", "Run the rewards here on a step's saved samples, and show the scores that differ.")
    for sub, groups in ((samples, 4), (rescore, None)):
        sub.add_argument("run", metavar="RUN", type=Path, help="a run folder")
        sub.add_argument("--step", type=int, help="default: the latest")
        sub.add_argument("--groups", type=int, default=groups, help=f"how many prompts (default: {groups or 'all'})")
        sub.add_argument("--eval", dest="evaluation", action="store_true", help="take an evaluation instead")
        sub.add_argument("--set", dest="data_set", metavar="NAME", help="only the prompts of that data set")
    rescore.add_argument("overrides", metavar="OVERRIDE", nargs="*", help="such as rewards=[other.py:score]")

    sub = command("clean", "List what runs can do without. With --yes, delete it.")
    sub.add_argument("runs", metavar="RUN", type=Path, nargs="+", help="a run folder")
    sub.add_argument("--yes", dest="deletes", action="store_true", help="delete what is listed")
    sub.add_argument(
        "--keep-last", dest="keeps_last", action="store_true", help="keep a finished run's last checkpoint"
    )

    sub = command("verify", "Check that a checkpoint or a Hugging Face folder is whole.")
    sub.add_argument("path", metavar="PATH", type=Path, help="one of those, or a run folder for all that it holds")

    sub = command("publish", "Publish a model to a folder or the Hugging Face Hub.")
    sub.add_argument("path", metavar="PATH", help="a run, a checkpoint of grpoflow or NeMo RL, or a model folder")
    sub.epilog = "What is not given is as in the run's recipe."
    sub.add_argument("--to", metavar="DEST", help="a folder, or hf://OWNER/NAME")
    sub.add_argument("--checkpoint", help="of a run: last, best or a step")
    sub.add_argument("--metric", help="take the checkpoint that is best by this metric, such as eval/aime/pass@8")
    sub.add_argument("--dtype", choices=["auto", "source", "bfloat16", "float16", "float32"], help="auto: as computed")
    sub.add_argument("--shard-megabytes", type=float, metavar="MB", help="size of a safetensors file")
    sub.add_argument("--adapter", action=argparse.BooleanOptionalAction, help="of a LoRA run: the PEFT adapter alone")
    sub.add_argument(
        "--public",
        dest="private",
        action="store_const",
        const=False,
        help="allow a public Hub repository, and make a new one public",
    )
    sub.add_argument("--replace", action="store_true", help="let DEST lose a model that this run did not publish")

    sub = command("nightly", "Run a suite of recipes, and judge each against its gates and its earlier nights.")
    sub.add_argument("suite", metavar="SUITE", help="a YAML file, or a built-in name: cpu, gpu")
    choice = sub.add_mutually_exclusive_group()
    choice.add_argument("--again", action="store_true", help="run only what did not pass in the latest night")
    choice.add_argument("--case", metavar="NAME", help="try one case, without adding a night to the history")

    command("topology", "Print this node's NVLink domain and its rank in the network, as JSON.")

    sub = command("up", "Start a local Prefect server with its UI and a worker, and apply the deployments.")
    sub.add_argument("--port", type=int, default=4200, help="default: 4200; 0 takes any free one")
    sub.add_argument("--suite", help="have nightly/repro run this suite at 02:00 UTC")

    sub = command("worker", "Run the deployments of your own Prefect server, also through that server's outages.")
    sub.add_argument("--pool", default="grpoflow", help="default: grpoflow")
    sub.add_argument("--limit", type=int, metavar="RUNS", help="how many at once (default: no limit)")
    return parser
