"""Views of the work that a public call does."""

import contextlib
from collections import OrderedDict
from functools import partial
from unittest import mock

from moe_gemm.kernels import cache, dispatch


@contextlib.contextmanager
def intercepted(around):
    """Calls `around(launch, problem)` in place of each `launch(problem)`."""
    real_plan = dispatch.plan

    def plan(*args):
        chosen = real_plan(*args)
        return chosen._replace(
            launch=chosen.launch._replace(run=partial(around, chosen.launch.run))
        )

    with mock.patch.multiple(dispatch, plan=plan, cache=OrderedDict()):
        yield


@contextlib.contextmanager
def recorded_problems():
    """Yields the list of the problems that back ends solve."""
    problems = []

    def record(launch, problem):
        problems.append(problem)
        launch(problem)

    with intercepted(record):
        yield problems


@contextlib.contextmanager
def recorded_builds():
    """Yields a list that grows whenever a kernel is compiled, or read from a disk cache."""
    import triton

    builds, directory = [], cache.directory()

    def on_lookup():
        builds.append("a native kernel")
        return directory

    with mock.patch.object(cache, "directory", on_lookup), triton.knobs.compilation.scope():
        triton.knobs.compilation.listener = lambda src, **_: builds.append(src.name)
        yield builds
