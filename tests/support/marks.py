import pytest


def heavy(*values):
    """Values of a parameter that only ``make test-heavy`` runs."""
    return [pytest.param(value, marks=pytest.mark.heavy) for value in values]


def heavy_among(values, *slow):
    assert set(slow) <= set(values)
    return [*(value for value in values if value not in slow), *heavy(*slow)]
