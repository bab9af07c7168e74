"""The options of `sbatch` for a run. Sites differ in what they accept, so there are several requests to try in turn."""

import re
from collections.abc import Mapping, Sequence

from grpo.errors import BadInput
from grpo.planning.placement import nodes_needed
from grpo.planning.plan import Plan

# sbatch also takes these options from the environment.
_VARIABLES = {
    "SBATCH_PARTITION": "partition",
    "SBATCH_GRES": "gres",
    "SBATCH_GPUS": "gpus",
    "SBATCH_GPUS_PER_NODE": "gpus-per-node",
    "SBATCH_GPUS_PER_TASK": "gpus-per-task",
    "SBATCH_MEM_PER_NODE": "mem",
    "SBATCH_MEM_PER_CPU": "mem-per-cpu",
    "SBATCH_MEM_PER_GPU": "mem-per-gpu",
}
_SHORT = {"G": "gpus", "p": "partition", "s": "oversubscribe", "x": "exclude"}
_MEMORY = {"mem", "mem-per-cpu", "mem-per-gpu"}


def by_name(options: Sequence[str]) -> dict[str, str]:
    """Values by long name. As for Slurm, the last of a name counts."""
    pairs = (
        option[2:].partition("=")[::2] if option.startswith("--") else (_SHORT.get(option[1:2], option), option[2:])
        for option in options
    )
    return dict(pairs)


def gpu_options(options: Mapping[str, str]) -> dict[str, str]:
    """Those that say how many GPUs to take. `--gres=none` is one."""
    return {
        name: value
        for name, value in options.items()
        if name in ("gpus", "gpus-per-node", "gpus-per-socket", "gpus-per-task")
        or (name in ("gres", "tres-per-task") and (value == "none" or _gpu_entries(value)))
    }


def users_options(plan: Plan, environment: Mapping[str, str]) -> dict[str, str]:
    slurm = plan.recipe.cluster.slurm
    inherited = {name: environment[variable] for variable, name in _VARIABLES.items() if environment.get(variable)}
    return inherited | ({"partition": slurm.partition} if slurm.partition else {}) | by_name(slurm.sbatch)


def requests(
    plan: Plan, theirs: Mapping[str, str], excluded: frozenset[str], *, has_segments: bool, memory_cap: str | None
) -> list[list[str]]:
    """The best first. `theirs` are the user's options, and `memory_cap` asks for the most that the site allows."""
    cluster, slurm = plan.recipe.cluster, plan.recipe.cluster.slurm
    named = {
        "nodes": nodes_needed(plan.request),
        "ntasks-per-node": 1,
        "segment": cluster.segment_size if has_segments else None,
        "partition": slurm.partition,
        "account": slurm.account,
        "time": slurm.time,
    }
    avoided = [*filter(None, [theirs.get("exclude")]), *sorted(excluded)]
    common = [
        *(f"--{name}={value}" for name, value in named.items() if value),
        *(["--exclusive"] if slurm.exclusive else []),
        "--no-requeue",
        *slurm.sbatch,
        *([f"--exclude={','.join(avoided)}"] if excluded else []),
    ]
    # `--exclusive` gives all of a node's cores, and only the site's default share of its memory.
    given = by_name(common)
    has_whole_nodes = given.get("exclusive") == "" and "oversubscribe" not in given
    memories = [memory_cap, "--mem=0"] if has_whole_nodes and not theirs.keys() & _MEMORY else []
    return [
        [*common, *filter(None, [gpus, memory])]
        for memory in (*filter(None, memories), None)
        for gpus in _ways_to_ask_for_gpus(plan, theirs)
    ]


def memory_cap(config: str, partitions: str, chosen: str | None) -> str | None:
    """From what `scontrol show` prints. Above the cap, `--mem=0` passes `--test-only`, and then never starts."""
    wanted = [
        line
        for line in partitions.splitlines()
        if (line.partition(" ")[0].partition("=")[2] in chosen.split(",") if chosen else " Default=YES" in line)
    ]
    for text in ("\n".join(wanted), config):  # A partition's cap replaces the cluster's.
        if caps := [(int(size), unit) for unit, size in re.findall(r"\bMaxMemPer(Node|CPU) *= *([1-9]\d*)", text)]:
            megabytes, unit = min(caps)
            return f"--mem={megabytes}M" if unit == "Node" else f"--mem-per-cpu={megabytes}M"
    return None


def _ways_to_ask_for_gpus(plan: Plan, theirs: Mapping[str, str]) -> Sequence[str | None]:
    count = plan.recipe.cluster.gpus_per_node
    if plan.device != "cuda" or not count:
        return [None]
    if own := gpu_options(theirs):
        _require_enough_gpus(own, count, nodes_needed(plan.request))
        return [None]
    # Only the last `--gres` counts, so ours repeats the user's other resources.
    resources = ",".join(filter(None, [f"gpu:{count}", theirs.get("gres")]))
    return [f"--gres={resources}", f"--gpus-per-node={count}"]


def _require_enough_gpus(options: Mapping[str, str], per_node: int, nodes: int) -> None:
    for name, value in options.items():
        if value == "none" or name == "gpus-per-socket":
            continue
        entries = _gpu_entries(value) if name in ("gres", "tres-per-task") else value.split(",")
        asked = sum(int(found[1]) if (found := re.search(r"(?:^|[:=])(\d+)$", entry)) else 1 for entry in entries)
        if asked < (needed := per_node * (nodes if name == "gpus" else 1)):
            raise BadInput(
                f"`--{name}={value}`, from `cluster.slurm.sbatch` or an SBATCH_ variable, asks for {asked} GPU(s) "
                f"where `cluster.gpus_per_node` needs {needed}. Raise it, or leave it out."
            )


def _gpu_entries(resources: str) -> list[str]:
    return [entry for entry in resources.split(",") if re.match(r"(gres[:/])?gpu([:=]|$)", entry)]
