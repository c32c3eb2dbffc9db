"""The one runner for many replicates: `vmap` in chunks, on every core and device, or on a Dask cluster."""

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import jax
import numpy as np
from jax import Array
lazy from distributed import as_completed
lazy from tqdm import tqdm

from ebjax.runtime.machine import Vector, cores, memory
from ebjax.runtime.programs import Program, Tree, by_slices, default_device, placed, working_bytes

if TYPE_CHECKING:
    from distributed import Client

_BYTES_PER_CALL = 2**24  # of what one program hands to the next, on a CPU
_WORK_PER_CALL = 2**29  # rows times terms: a fraction of a second, so that Ctrl-C is prompt


@dataclass(frozen=True)
class _Chunked:
    function: Callable[[Tree, Tree], Tree]
    chunk: int
    heavy: ClassVar[bool] = True

    @property
    def label(self) -> str:
        return str(getattr(self.function, "__name__", "batch"))


@Program
def _map_chunks(how: _Chunked, shared: Tree, varying: Tree, count: Array) -> Tree:
    """Several chunks in one call, which then pays once for its working memory and the trip to the device."""
    mapped = jax.vmap(lambda one: how.function(shared, one))
    return by_slices(mapped, varying, how.chunk, wanted=count)


@functools.cache
def budget(device: Any) -> int:
    """The bytes that one call may use. Several run at once."""
    if device.platform == "cpu":
        return memory()[0] // (4 * cores())
    return (device.memory_stats() or {}).get("bytes_limit", 2**32) // 4


class Batch(NamedTuple):
    """One call's replicates. Of the `indices` the first `real` count, and the rest repeat the last."""

    indices: Vector
    real: int
    chunk: int
    budget: int

    @classmethod
    def padded(cls, first: int, real: int, size: int, chunk: int, device: Any) -> Batch:
        return cls(first + np.minimum(np.arange(size), real - 1), real, chunk, budget(device))

    def map(self, function: Callable[[Tree, Tree], Tree], shared: Tree, varying: Tree) -> Tree:
        """`function(shared, one)` for each replicate, left on the device, in the largest chunks that fit."""
        chunk = self.chunk
        while True:
            arguments = _Chunked(function, chunk), shared, varying, np.int64(self.real)
            executable, arrays = _map_chunks.compiled(*arguments)
            excess = (working_bytes(executable) - 1) // self.budget
            if excess <= 0 or chunk == 1:
                return jax.block_until_ready(executable(*arrays))
            chunk = max(chunk >> excess.bit_length(), 1)

    def fetch(self, results: Tree) -> Tree:
        """The real replicates, on the host."""
        if default_device().platform != "cpu":  # so that the rest do not cross the bus
            results = jax.tree.map(lambda leaf: leaf[: self.real], results)
        return jax.tree.map(lambda leaf: np.array(np.asarray(leaf)[: self.real]), results)


class Job(NamedTuple):
    """`work(batch, arguments)` gives the results of a batch's replicates, on the host."""

    work: Callable[[Batch, Tree], Tree]
    arguments: Tree
    rows: int
    terms: int
    shares_terms: bool = True  # whether all replicates read one matrix, or each has its own
    fits: int = 1  # in one replicate

    def sizes(self, device: Any, replicates: int) -> tuple[int, int]:
        """Replicates in a chunk, and in a call: powers of two, which on a CPU ignore how many are wanted."""
        held = 8 * self.rows * (1 if self.shares_terms else 4 + self.terms)
        if device.platform != "cpu":
            size = power_of_two(min(budget(device) // (8 * held), 2 * replicates - 1, 2**16))
            return size, size
        # Chunks should fit in cache, but a shared matrix is only read quickly by enough replicates at once.
        wanted = min(max(2**17 // self.rows, self.terms), 32)
        if not self.shares_terms:
            wanted = min(2**19 // (self.rows * (8 + self.terms)), 64)
        chunk = power_of_two(min(wanted, budget(device) // (8 * held)))
        work = self.rows * (self.terms + 16) * (1 if self.shares_terms else 16 * self.fits)
        return chunk, max(power_of_two(min(_WORK_PER_CALL // work, _BYTES_PER_CALL // held, 1024)), chunk)


def power_of_two(most: int) -> int:
    return 1 << (max(most, 1).bit_length() - 1)


class Span(NamedTuple):
    """Consecutive replicates of one job: the unit that is sent to a core, and saved."""

    job: int
    first: int
    size: int


def devices() -> list[Any]:
    return jax.local_devices() if jax.default_device.value is None else [default_device()]


def device_name() -> str:
    first, *others = devices()
    if first.platform == "cpu":
        return f"CPU, {cores()} cores"
    return f"{1 + len(others)} x {first.device_kind}" if others else str(first.device_kind)


def spans(job: Job, number: int, first: int, last: int) -> list[Span]:
    """Cut replicates of job `number` into whole chunks, finely enough to keep every core and device busy."""
    chunk, call = job.sizes(default_device(), -(-(last - first) // len(devices())))
    size = min(call, chunk * -(-(last - first) // (chunk * 2 * cores())))
    return [Span(number, start, min(size, last - start)) for start in range(first, last, size)]


def _run_span(job: Job, span: Span, device: Any) -> Tree:
    chunk, call = job.sizes(device, span.size)
    parts, first, end = [], span.first, span.first + span.size
    with jax.default_device(None if device == jax.local_devices()[0] else device), jax.enable_x64(True):
        while first < end:  # a cluster's worker may take smaller calls than the machine that cut the spans
            count = min(call, end - first)
            batch = Batch.padded(first, count, call, chunk, device)
            try:
                parts.append(job.work(batch, job.arguments))
                first += count
            except jax.errors.JaxRuntimeError as error:
                if "RESOURCE_EXHAUSTED" not in str(error) or call == 1:
                    raise
                chunk, call = max(chunk // 2, 1), call // 2
    return jax.tree.map(lambda *pieces: np.concatenate(pieces), *parts)


def _on_this_machine(jobs: Sequence[Job], todo: Sequence[Span]) -> Iterator[tuple[Span, Tree]]:
    local = devices()
    copies = [[job._replace(arguments=placed(job.arguments, device)) for job in jobs] for device in local]
    # XLA spreads small operations badly, so each core gets its own calls. A GPU needs two to stay fed.
    workers = cores() if local[0].platform == "cpu" else 2 * len(local)
    pool, waiting = ThreadPoolExecutor(workers), enumerate(todo)
    running: dict[Future[Tree], Span] = {}
    try:
        while True:
            for turn, span in islice(waiting, 2 * workers - len(running)):
                place = turn % len(local)
                running[pool.submit(_run_span, copies[place][span.job], span, local[place])] = span
            if not running:
                return
            for future in wait(running, timeout=0.2, return_when=FIRST_COMPLETED).done:
                yield running.pop(future), future.result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


class _Parcel:
    """Hides a job from Dask, which would search its tuples for tasks."""

    def __init__(self, job: Job) -> None:
        self.job = job

    def open(self) -> _Parcel:
        return self

    def run(self, span: tuple[int, int, int]) -> Tree:
        return _run_span(self.job, Span(*span), default_device())


def _on_cluster(jobs: Sequence[Job], todo: Sequence[Span], client: Client) -> Iterator[tuple[Span, Tree]]:
    # Submitted rather than scattered, so that the scheduler can restore a job that a dead worker held.
    parcels = [client.submit(_Parcel.open, _Parcel(job), pure=False) for job in jobs]
    running = {client.submit(_Parcel.run, parcels[span.job], tuple(span), pure=False): span for span in todo}
    try:
        for future in as_completed(list(running), loop=client.loop):
            yield running.pop(future), future.result()
    finally:
        client.cancel([*running, *parcels])


def stream(
    jobs: Sequence[Job], todo: Sequence[Span], label: str, client: Client | None = None
) -> Iterator[tuple[Span, Tree]]:
    """Each span with its results, in the order that they finish. Long work shows a progress bar."""
    finished = _on_this_machine(jobs, todo) if client is None else _on_cluster(jobs, todo, client)
    if not ("ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())):
        yield from finished
        return
    with tqdm(total=sum(span.size for span in todo), desc=label, unit=" fits", delay=1, leave=False) as bar:
        for span, results in finished:
            bar.update(span.size)
            yield span, results


def run(job: Job, replicates: int, label: str, client: Client | None = None) -> Vector:
    """All replicates of a job whose result is one array, stacked along a new first axis."""
    whole = np.empty(0)
    for span, results in stream([job], spans(job, 0, 0, replicates), label, client):
        whole = whole if len(whole) else np.empty((replicates, *results.shape[1:]))
        whole[span.first : span.first + span.size] = results
    return whole
