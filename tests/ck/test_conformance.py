"""The conformance suite on the stand-in: each of its tests that names a back end."""

import inspect

from tests.conformance import test_experts, test_faults, test_forms, test_fp8, test_products

BACKENDS = ["ck"]

fp8_wgrad = test_fp8.fp8_wgrad

for _module in (test_products, test_faults, test_forms, test_experts, test_fp8):
    _topic = _module.__name__.rpartition(".")[2]
    for _name, _test in vars(_module).items():
        if _name.startswith("test_") and "backend" in inspect.signature(_test).parameters:
            globals()[_topic + _name.removeprefix("test")] = _test
