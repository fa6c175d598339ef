"""The interface for running independent jobs, and its local implementation."""

from collections.abc import Callable, Iterable, Iterator

from driprec.errors import DripError


class Executor:
    """Runs jobs in this process, each when its result is requested. `RayExecutor` runs them on a cluster."""

    def map[Job, Result](self, function: Callable[[Job], Result], jobs: Iterable[Job]) -> Iterator[Result]:
        """Yield results in the order of `jobs`. For a few long jobs, such as fits."""
        return map(function, jobs)

    def map_unordered[Job, Result](
        self, function: Callable[[Job], Result], jobs: Iterable[Job]
    ) -> Iterator[tuple[int, Result | DripError]]:
        """Yield (job index, result) in order of completion. The result of a job that fails on a cluster is an error."""
        return enumerate(map(function, jobs))

    def map_batches[Result](self, function: Callable[[int], Result], starts: range) -> Iterator[Result]:
        """Yield results in the order of `starts`. For many short jobs whose results do not fit in memory together."""
        return map(function, starts)


LOCAL_EXECUTOR = Executor()
