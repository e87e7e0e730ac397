"""A test that is parametrized with `ranks` runs in that many processes, joined by gloo."""

import inspect

import pytest

from tests.distributed import pool


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if "ranks" not in pyfuncitem.funcargs:
        return None
    names = inspect.signature(pyfuncitem.obj).parameters
    arguments = {name: pyfuncitem.funcargs[name] for name in names}
    pool.run_on(arguments["ranks"], pyfuncitem.obj, **arguments)
    return True


@pytest.fixture(scope="package", autouse=True)
def _close_pools():
    yield
    pool.close_all()
