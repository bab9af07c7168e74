"""The driver's side of the checks that need several ranks: collectives, gradient and checkpoint."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypeVar

from checkpoints.drafts import draft_manifest
from checkpoints.files import scratch_beside
from checkpoints.inputs import Survey
from checkpoints.safetensors_index import stored_tensors
from checkpoints.store import CheckpointStore, verify_checkpoint
from gpu.cluster.context import RunContext
from gpu.cluster.reservation import Reservation
from gpu.doctor.builders import collectives_worker, trainer_worker
from gpu.doctor.made_up_groups import made_up_groups
from gpu.doctor.results import LeftOut
from gpu.doctor.worker_group import CheckWorkers, worker_group
from gpu.machine.fault import MachineFault
from gpu.workers.rendezvous import GroupRank
from grpo.algorithm.batch import worker_shares
from grpo.config.recipe import ComputeDtype
from grpo.errors import some_of
from grpo.planning.plan import Plan
from grpo.units import size

if TYPE_CHECKING:
    from gpu.doctor.rank import Rank
    from gpu.doctor.trainer_worker import TrainerWorker

AnyRank = TypeVar("AnyRank", bound="Rank")

# The largest relative error allowed in any tensor's gradient. Rounding alone gives about 2e-6 and 0.03.
_GRADIENT_ERRORS: dict[ComputeDtype, float] = {"float32": 2e-3, "bfloat16": 0.1}


def collectives(run: RunContext, reservation: Reservation, seconds: float) -> str:
    reservation.open()
    slots = reservation.slots["trainer"] + ([] if run.plan.request.colocated else reservation.slots["generator"])
    if len(slots) == 1:
        raise LeftOut("There is only one rank.")
    with worker_group(run, reservation, "collectives", slots, seconds, collectives_worker) as group:
        _join(group, reservation)
        found = group.call(lambda worker, _: worker.wrong_collectives())
        if wrong := {name for names in found for name in names}:
            hosts = {host for host, names in zip(group.hosts.values(), found, strict=True) if names}
            raise MachineFault(f"These gave wrong values on {some_of(hosts)}: {some_of(wrong, 5)}.")
        bandwidth = min(group.call(lambda worker, _: worker.bus_bandwidth()))
    library, nodes = "NCCL" if run.plan.device == "cuda" else "gloo", len({slot.node for slot in slots})
    return (
        f"{len(slots)} ranks on {nodes} node(s) exchange the right values through {library}. "
        f"An all-reduce has {size(bandwidth)}/s of bus bandwidth."
    )


def gradient(run: RunContext, reservation: Reservation, seconds: float) -> str:
    with _trainers_after_an_update(run, reservation, "gradient", seconds) as group:
        errors = {
            name: error for own in group.call(lambda worker, _: worker.gradient_errors()) for name, error in own.items()
        }
    if missing := stored_tensors(run.inputs.model.folder).keys() - errors.keys():
        raise MachineFault(f"The trainers have no gradient for {some_of(missing)}.")
    plan, limit = run.plan, _GRADIENT_ERRORS[run.plan.dtype]
    worst = max(errors, key=lambda name: math.inf if math.isnan(errors[name]) else errors[name])
    if not errors[worst] <= limit:
        raise MachineFault(
            f"The gradient of {worst} differs from that of plain sequences by {errors[worst]:.2g} of its norm, "
            f"and the limit in {plan.dtype} is {limit:g}."
        )
    trainer = plan.recipe.trainer
    return (
        f"{trainer.workers} {trainer.backend} trainer(s) in {plan.dtype} give the gradient of plain sequences, "
        f"to {errors[worst]:.1g} of its norm{_on_compiling(plan)}."
    )


def checkpoint(run: RunContext, reservation: Reservation, seconds: float) -> str:
    # Kept apart from the run's own checkpoints, or the `refit` check would resume from this one.
    store = CheckpointStore(run.folder.path / "restored")
    scratch = scratch_beside(store.path(1))
    with _trainers_after_an_update(run, reservation, "checkpoint", seconds) as group:
        saved = group.call(lambda worker, _: worker.save(scratch))
        if zeros := {name for _, names in saved for name in names}:  # Zeros would match even without a restore.
            raise MachineFault(
                f"After an update, the trainers hold only zeros in {some_of(zeros)}.", "Mend `gradient` first."
            )
        files = {name: record for own, _ in saved for name, record in own.items()}
        draft = draft_manifest(run.inputs, Survey(run.plan, {}, {}, [], []), 1).model_copy(update={"files": files})
        store.commit(scratch, group.call_first(lambda worker, _: worker.join_shares(scratch, draft)))
        verify_checkpoint(store.path(1))
        if changed := {name for names in group.call(lambda worker, _: worker.restore(store.path(1))) for name in names}:
            raise MachineFault(f"These tensors were not restored as they were saved: {some_of(changed)}.")
    written = size(sum(record.bytes for record in files.values()))
    return f"{written} of weights and optimizer state were saved, verified, and restored bit for bit."


@contextmanager
def _trainers_after_an_update(
    run: RunContext, reservation: Reservation, check: str, seconds: float
) -> Iterator[CheckWorkers["TrainerWorker"]]:
    reservation.open()
    slots, shares = (
        reservation.slots["trainer"],
        worker_shares(made_up_groups(run.plan.recipe.trainer.replicas), run.plan.recipe),
    )
    with worker_group(run, reservation, check, slots, seconds, trainer_worker) as group:
        _join(group, reservation)
        group.call(lambda worker, _: worker.start())
        group.call(lambda worker, rank: worker.update(shares[rank][0]))
        yield group


def _join(group: CheckWorkers[AnyRank], reservation: Reservation) -> None:
    """Makes the workers one group in torch.distributed."""
    size, folder = len(group.hosts), reservation.rendezvous_folder
    rendezvous = group.call_first(lambda worker, _: worker.host_rendezvous(folder)) if size > 1 else None
    group.call(lambda worker, rank: worker.join(GroupRank(rank, size, rendezvous, "doctor")))


def _on_compiling(plan: Plan) -> str:
    if plan.compiles_layers:
        return ", with flex attention and compiled layers"
    if plan.device == "cuda":
        return ", with flex attention. Left out: compiled layers, which these trainer settings do not use"
    return ". Left out: flex attention and compiled layers, which are used only on a GPU"
