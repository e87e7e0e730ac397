"""Comparisons of outputs and gradients with float64."""

import math

import torch

from tests.support.memory import dirty_memory

_FEWEST_ELEMENTS = 128  # over fewer, one error can be twice another by chance


def evaluate(function, tensors, dy, *, dtype=None, frozen=()):
    """Returns `y = function(**tensors)` and each gradient by name, in `dtype` if it is given."""
    leaves = {
        name: tensor.detach().to(dtype or tensor.dtype).requires_grad_(name not in frozen)
        for name, tensor in tensors.items()
    }
    y = function(**leaves)
    trained = {name: leaf for name, leaf in leaves.items() if name not in frozen}
    gradients = torch.autograd.grad(y, list(trained.values()), dy.to(y.dtype))
    return {"y": y.detach()} | {
        f"{name}.grad": g for name, g in zip(trained, gradients, strict=True)
    }


def assert_equal(actual, expected, name="result"):
    """Equal values, after rounding `expected` to `actual`'s dtype. NaN equals nothing."""
    torch.testing.assert_close(
        actual, expected.to(actual.dtype), rtol=0, atol=0, msg=lambda text: f"{name}: {text}"
    )


def assert_all_equal(actual, expected):
    """`assert_equal` on two results of `evaluate`."""
    assert actual.keys() == expected.keys()
    for name in expected:
        assert_equal(actual[name], expected[name], name)


def _row_norms(tensor):
    """One norm for each index of the first dimension; narrow rows are taken several at a time."""
    squares = tensor.double().reshape(len(tensor), -1).square()
    window = min(len(tensor), math.ceil(_FEWEST_ELEMENTS / squares.shape[1]))
    return squares.sum(1).unfold(0, window, 1).sum(1).sqrt()


def assert_rows_within(actual, exact, bound, name="result"):
    """Each row's error is at most `bound`: a share of its norm, or a tensor of one for each."""
    assert actual.shape == exact.shape, f"{name}: shape {actual.shape}, not {exact.shape}"
    if not exact.numel():
        return
    norms, errors = _row_norms(exact), _row_norms(actual.double() - exact)
    allowed = bound if torch.is_tensor(bound) else bound * norms
    allowed = allowed * max(1, _FEWEST_ELEMENTS / exact.numel())
    wrong = (~(errors <= allowed)).nonzero().flatten().tolist()
    assert not wrong, (
        f"{name} {tuple(exact.shape)}: {len(wrong)} rows are wrong, from {wrong[:8]}. The first "
        f"has norm {norms[wrong[0]]:.3g}, error {errors[wrong[0]]:.3g} > {allowed[wrong[0]]:.3g}"
    )


def assert_accurate(actual, exact, own, name="result", precision=None):
    """Row by row, the error against float64 `exact` is at most twice that of torch's `own` result.

    A row on which torch was lucky is allowed torch's usual relative error. That is never taken to
    be less than one rounding to `precision`, or than what the order of a long sum can change.
    """
    bound = 0.0
    if exact.numel():
        precision = precision or own.dtype
        accumulator = torch.promote_types(precision, torch.float32)
        least = max(torch.finfo(precision).eps / 4, 32 * torch.finfo(accumulator).eps)
        norms, errors = _row_norms(exact), _row_norms(own.double() - exact)
        usual = (errors.norm() / norms.norm()).nan_to_num().clamp(min=least)
        bound = 2 * torch.maximum(errors, usual * norms)
    assert_rows_within(actual, exact, bound, name)


def _evaluate_dirty(function, tensors, dy, frozen):
    with dirty_memory():
        actual = evaluate(function, tensors, dy, frozen=frozen)
    assert actual["y"].dtype == dy.dtype
    return actual


def check_exact(function, oracle, tensors, dy, *, frozen=()):
    """On integer inputs and dirty memory, the output and every gradient equal the oracle's."""
    actual = _evaluate_dirty(function, tensors, dy, frozen)
    assert_all_equal(actual, evaluate(oracle, tensors, dy, dtype=torch.float64, frozen=frozen))
    return actual


def check_accurate(function, oracle, tensors, dy, *, frozen=()):
    """On dirty memory, the output and every gradient pass `assert_accurate`."""
    actual = _evaluate_dirty(function, tensors, dy, frozen)
    exact = evaluate(oracle, tensors, dy, dtype=torch.float64, frozen=frozen)
    own = evaluate(oracle, tensors, dy, frozen=frozen)
    for name in exact:
        assert_accurate(actual[name], exact[name], own[name], name, dy.dtype)
    return actual
