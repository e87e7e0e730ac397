"""The stress script still runs, and the suite's checks can fail."""

import pytest
import torch

from tests import stress
from tests.conformance import cases
from tests.support import inputs, machine
from tests.support.spies import intercepted


@pytest.mark.skipif(machine.ON_GPU, reason="on a GPU, run python -m tests.stress itself")
def test_every_part_passes_at_a_small_size(capsys):
    status = stress.main(["--cases", "40", "--steps", "20"])
    printed = capsys.readouterr().out
    assert status == 0 and printed.count("passed") == len(stress.PARTS), printed


def test_guard_bands_catch_a_write_past_the_end():
    def overrun(problem):
        out = problem.out
        out.as_strided((out.numel() + 1,), (1,)).zero_()

    with intercepted(lambda _, problem: stress.launch_between_guard_bands(overrun, problem)):
        with pytest.raises(AssertionError, match="stray bytes"):
            cases.build("stacked", torch.bfloat16).forward()


def leave_last_row(launch, problem):
    before = problem.out[-1].clone()
    launch(problem)
    problem.out[-1] = before


def spoil_one_row(launch, problem):
    launch(problem)
    problem.out[0] *= 1.01


@pytest.mark.parametrize("fault", [leave_last_row, spoil_one_row])
def test_the_error_bound_catches(fault):
    case = cases.build("stacked", torch.bfloat16, n=256, make=inputs.normal, backend="reference")
    with intercepted(fault), pytest.raises(AssertionError, match="rows are wrong"):
        case.check()
