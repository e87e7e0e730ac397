"""These tests run on the stand-in. CK_TESTS=required forbids skipping them for want of a toolchain;
CK_TESTS=all also builds every instance that a test reaches, where CI builds catalog.IN_CI alone.
"""

import os
from unittest import mock

import pytest

from moe_gemm.kernels.ck import instances
from tests.ck import catalog, standin, toolchain
from tests.support import machine


@pytest.fixture(autouse=True)
def _on_the_stand_in():
    if machine.ON_GPU:
        pytest.skip("the HIP stand-in is for machines with no GPU")
    if not toolchain.ROCM.exists():
        stop = pytest.fail if os.environ.get("CK_TESTS") else pytest.skip
        stop("the ROCm toolchain is missing: `make test-ck` installs it")
    choose = instances.choose

    def choose_in_ci(*arguments):
        choice = choose(*arguments)
        if catalog.EVERYTHING or isinstance(choice, str):
            return choice
        instance = catalog.substitute(choice.instance)
        if instance is None:
            pytest.skip(f"CI does not build {choice.instance}")
        return choice._replace(instance=instance)

    with standin.installed(), mock.patch.object(instances, "choose", choose_in_ci):
        yield
