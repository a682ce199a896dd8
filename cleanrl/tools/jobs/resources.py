"""Sharing the cores, GPUs and memory among jobs, so that workers × threads never exceeds the cores."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from cleanrl.runtime.compute.limits import allowed_cores, allowed_memory, available_cores
from cleanrl.runtime.errors import notify, require
from cleanrl.tools.jobs.gpus import is_small, jobs_per_gpu, may_stay_on_cpu, takes_any_gpu, visible_gpus
from cleanrl.tools.jobs.options import Cluster
from cleanrl.tools.jobs.planning import Job

# Libraries size their pools from these when they load. The scripts' --threads and ALE follow the first.
THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "TORCHINDUCTOR_COMPILE_THREADS",
)
BYTES_BESIDE_FRAMES = 1_000_000_000
BYTES_IF_UNDECLARED = 8_000_000_000  # a job with a million Atari frames


class Shares(NamedTuple):
    workers: int  # on a cluster, 0 means as many as it has room for
    threads: int  # the most that a job takes unless its --threads says otherwise
    gpus: list[str]  # as CUDA_VISIBLE_DEVICES names them
    cluster: Cluster | None = None
    hides_gpus: bool = False  # from jobs that are better off with a core each
    undeclared: str = ""  # a script that keeps cores idle, since it does not say what it needs

    def __str__(self) -> str:
        if self.cluster:
            room = cluster_capacity(self.threads, self.cluster)
            return f"Running {self.workers or room} at a time on the cluster"
        if self.hides_gpus:
            return f"Running {self.workers} at a time on the CPU, as the networks are small (--device cuda overrides)"
        gpus = f", on {len(self.gpus)} GPU{'s' * (len(self.gpus) > 1)}" if self.gpus else ""
        advice = (
            f". More may fit, once the Traits in the Args of {self.undeclared}.py say what it needs, as in "
            "needs=lambda args: Needs(width=64, vectors=args.num_envs * 128). --workers overrides"
        )
        return f"Running {self.workers} at a time{gpus}{advice * bool(self.undeclared)}"


def cores_needed(job: Job) -> int:
    envs = job.settings["num_envs"] if job.settings.get("subprocess_envs") else 1
    env_processes = min(envs, job.settings.get("env_processes") or envs)
    return max(job.settings.get("threads") or 1, env_processes) + (job.needs.processes if job.needs else 0)


def memory_needed(job: Job) -> int:
    if job.needs:
        return BYTES_BESIDE_FRAMES + job.needs.memory
    return BYTES_IF_UNDECLARED if job.settings else BYTES_BESIDE_FRAMES


def cluster_capacity(cpus: int, cluster: Cluster) -> int:
    """How many such jobs fit on the nodes that are alive."""
    import ray

    def room_on(node: dict[str, float]) -> float:
        gpus, node_gpus = cluster.gpus_per_job, node.get("GPU", 0)
        by_memory = node.get("memory", 0) // cluster.bytes_per_job if cluster.bytes_per_job else math.inf
        by_gpus = node_gpus // gpus if gpus >= 1 else node_gpus * math.floor(1 / gpus + 1e-9) if gpus else math.inf
        return min(node.get("CPU", 0) // cpus, by_memory, by_gpus)  # a share of a GPU cannot span two

    return int(sum(room_on(node["Resources"]) for node in ray.nodes() if node["Alive"]))


def share_cluster(jobs: Sequence[Job], requested_workers: int | None, cluster: Cluster) -> Shares:
    need, gpus = max(map(cores_needed, jobs)), cluster.gpus_per_job
    cpus = cluster.cpus_per_job or need
    cluster = cluster._replace(bytes_per_job=max(job.needs.memory if job.needs else 0 for job in jobs))
    require(
        cpus >= need, f"--cpus-per-job {cpus} is less than the {need} threads or env processes that a job asks for."
    )
    for job in jobs:
        require(job.settings, f"{job.source.name}.py is not built on the runtime, so it has no run folder to collect.")
        require(gpus or not job.settings["device"].startswith("cuda"), "--device cuda needs --gpus-per-job.")
    require(
        requested_workers or cluster_capacity(cpus, cluster),
        f"No node has {cpus} CPUs, {gpus:g} GPUs and {cluster.bytes_per_job / 1e9:.1f} GB for a job. "
        "To wait for one that has, add --workers.",
    )
    return Shares(requested_workers or 0, cpus, [], cluster)


def default_workers(jobs: Sequence[Job], gpus: int) -> int:
    """As many as the GPUs, or else the cores, have room for, and that fit in main memory together."""
    pinned = [job for job in jobs if job.settings.get("device", "").startswith("cuda:")]
    if gpus:
        room = gpus * jobs_per_gpu([*filter(takes_any_gpu, jobs), *pinned])
    elif pinned:
        room = max(len({job.settings["device"] for job in pinned}), jobs_per_gpu(pinned))
    else:
        room = allowed_cores()
    return max(1, min(room, allowed_memory() // max(map(memory_needed, jobs))))


def share_machine(jobs: Sequence[Job], requested_workers: int | None, cluster: Cluster | None = None) -> Shares:
    if cluster:
        return share_cluster(jobs, requested_workers, cluster)
    cores, need = allowed_cores(), max(map(cores_needed, jobs))
    on_gpus = [job for job in jobs if takes_any_gpu(job)]
    gpus = visible_gpus() if on_gpus else []
    hides_gpus = bool(gpus) and all(map(is_small, on_gpus))  # all or none, so that variants meet on one device
    gpus = [] if hides_gpus else gpus
    wanted = min(requested_workers or default_workers(jobs, len(gpus)), len(jobs))
    workers = min(wanted, max(1, cores // need))
    if requested_workers and workers < wanted:
        notify(f"--workers {requested_workers} is lowered to {workers}: a job needs {need} of the {cores} cores.")
    has_env_processes = any(job.settings.get("subprocess_envs") for job in jobs)  # each would inherit the full share
    threads = 1 if has_env_processes else min(cores // workers, available_cores())
    is_held_back = not requested_workers and workers < min(len(jobs), cores // need)
    undeclared = next((job.source.name for job in jobs if is_held_back and job.settings and not job.needs), "")
    return Shares(workers, threads, gpus, None, hides_gpus, undeclared)


def thread_flags(job: Job, shares: Shares) -> list[str]:
    """A resumed run keeps the threads that it had, which may be more than its share now."""
    had = job.stored.get("resolved", {}).get("threads", 1)
    return ["--threads", str(shares.threads)] if had > shares.threads and not job.settings["threads"] else []


def limited_environment(job: Job, shares: Shares, gpu: str | None) -> dict[str, str]:
    threads = job.settings.get("threads") or shares.threads
    gpu = "" if shares.hides_gpus and may_stay_on_cpu(job) else gpu
    return dict.fromkeys(THREAD_VARIABLES, str(threads)) | ({} if gpu is None else {"CUDA_VISIBLE_DEVICES": gpu})
