"""The checks that run on a group of ranks: collectives, gradient and checkpoint. This side judges what they find."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from checkpoints.files import scratch_beside
from checkpoints.run import Run
from checkpoints.safetensors_index import stored_tensors
from checkpoints.store import CheckpointStore, verify_checkpoint
from gpu.cluster.reservation import Reservation
from gpu.doctor.made_up_groups import made_up_groups
from gpu.doctor.results import LeftOut
from gpu.doctor.worker_group import CheckWorkers, worker_group
from gpu.machine.fault import MachineFault
from grpo.algorithm.batch import worker_shares
from grpo.config.recipe import ComputeDtype
from grpo.errors import some_of
from grpo.planning.plan import Plan
from grpo.units import size

_COLLECTIVES_WORKER = "gpu.doctor.collectives_worker:CollectivesWorker"
_TRAINER_WORKER = "gpu.doctor.trainer_worker:TrainerWorker"
# Of the worst tensor. Rounding alone comes to about 2e-6 and 0.03.
_GRADIENT_ERRORS: dict[ComputeDtype, float] = {"float32": 2e-3, "bfloat16": 0.1}


def collectives(run: Run, reservation: Reservation, seconds: float) -> str:
    reservation.open()
    sites = reservation.sites["trainer"] + ([] if run.plan.request.colocated else reservation.sites["generator"])
    if len(sites) == 1:
        raise LeftOut("There is only one rank.")
    with worker_group(run, reservation, "collectives", sites, seconds) as group:
        group.build(_COLLECTIVES_WORKER, [(run.plan, site.address) for site in sites])
        group.join()
        found = group.call_all("wrong_collectives")
        if wrong := {name for names in found for name in names}:
            hosts = {host for host, names in zip(group.hosts.values(), found, strict=True) if names}
            raise MachineFault(f"These gave wrong values on {some_of(hosts)}: {some_of(wrong, 5)}.")
        bandwidth = min(group.call_all("bus_bandwidth"))
    library, nodes = "NCCL" if run.plan.device == "cuda" else "gloo", len({site.node for site in sites})
    return (
        f"{len(sites)} ranks on {nodes} node(s) exchange the right values through {library}. "
        f"An all-reduce has {size(bandwidth)}/s of bus bandwidth."
    )


def gradient(run: Run, reservation: Reservation, seconds: float) -> str:
    with _trainers_after_an_update(run, reservation, "gradient", seconds) as group:
        errors = {name: error for own in group.call_all("gradient_errors") for name, error in own.items()}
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


def checkpoint(run: Run, reservation: Reservation, seconds: float) -> str:
    # Not among the run's own checkpoints, from which the check of the refit would resume.
    store = CheckpointStore(run.folder.path / "restored")
    scratch = scratch_beside(store.path(1))
    with _trainers_after_an_update(run, reservation, "checkpoint", seconds) as group:
        saved = group.call_all("save", scratch)
        if zeros := {name for _, names in saved for name in names}:  # They would pass for restored.
            raise MachineFault(
                f"After an update, the trainers hold only zeros in {some_of(zeros)}.", "Mend `gradient` first."
            )
        files = {name: record for own, _ in saved for name, record in own.items()}
        draft = run.draft_manifest(1).model_copy(update={"files": files})
        store.commit(scratch, group.call("join_shares", [(scratch, draft)])[0])
        verify_checkpoint(store.path(1))
        if changed := {name for names in group.call_all("restore", store.path(1)) for name in names}:
            raise MachineFault(f"These tensors were not restored as they were saved: {some_of(changed)}.")
    written = size(sum(record.bytes for record in files.values()))
    return f"{written} of weights and optimizer state were saved, verified, and restored bit for bit."


@contextmanager
def _trainers_after_an_update(run: Run, reservation: Reservation, check: str, seconds: float) -> Iterator[CheckWorkers]:
    reservation.open()
    sites, shares = reservation.sites["trainer"], worker_shares(made_up_groups(run.recipe.trainer.replicas), run.recipe)
    with worker_group(run, reservation, check, sites, seconds) as group:
        group.build(_TRAINER_WORKER, [(run.plan, site.address) for site in sites])
        group.join()
        group.call_all("start")
        group.call("update", [(groups,) for (groups,) in shares])
        yield group


def _on_compiling(plan: Plan) -> str:
    if plan.compiles_layers:
        return ", with flex attention and compiled layers"
    if plan.device == "cuda":
        return ", with flex attention. Left out: compiled layers, which these trainer settings do not use"
    return ". Left out: flex attention and compiled layers, which are used only on a GPU"
