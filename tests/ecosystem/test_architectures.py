"""`convert`, `report` and `fold` on the architectures of other libraries."""

import re

import pytest

from ecosystem import measures
from ecosystem.architectures import ARCHITECTURES
from ecosystem.measures import MODES

# Rounding in float64 stays far below this, and a single step in float32 would exceed it.
TOLERANCE = 1e-9


@pytest.fixture(scope="module", params=ARCHITECTURES)
def name(request):
    """Its scope keeps the tests of one architecture together, so that it is built once."""
    return request.param


@pytest.mark.parametrize("mode", MODES)
def test_convert_keeps_the_results(name, mode):
    comparison = measures.compare(name, mode)
    assert max(comparison.differences.values()) < TOLERANCE, comparison.differences


def test_convert_keeps_types_and_keys(name):
    comparison = measures.compare(name, "training")
    assert comparison.changed_types == []
    assert comparison.has_same_keys


@pytest.mark.parametrize("mode", MODES)
def test_every_norm_runs_on_the_kernels(name, mode):
    comparison = measures.compare(name, mode)
    sizes = {norm: [c.nbytes for c in calls] for norm, calls in comparison.kernel_calls.items()}
    assert sizes == comparison.input_bytes != {}


def _is_borne_out(entry, calls, expected_calls):
    """Whether all that the entry says of a norm happened in its calls on the kernels."""
    if entry.status == "skipped":
        return True
    if entry.status == "plain":
        return len(calls) == expected_calls
    detail, is_partial = re.subn(r" in \d+ of its \d+ calls", "", entry.detail.partition(";")[0])
    claims = [site.split(" + ") for site in detail.split(", ")]

    def bears_out(call, step):
        if step == "norm" or step.startswith(("depthwise ", "pointwise ", "linear ")):
            return call.has_convolution
        if step == "gate":
            return call.has_gate
        if step == "drop path":
            return call.has_factor
        return call.has_add if step.startswith("add") else call.has_activation

    is_seen = (any(all(bears_out(c, step) for step in steps) for c in calls) for steps in claims)
    return all(is_seen) and (is_partial or sum(c.is_fused for c in calls) == expected_calls)


@pytest.mark.parametrize("mode", MODES)
def test_report_claims_no_more_than_happens(name, mode):
    """A norm that does not run in this mode, such as that of an auxiliary head, is not judged."""
    comparison = measures.compare(name, mode)
    entries = {entry.name: entry for entry in comparison.report}
    assert comparison.input_bytes.keys() <= entries.keys()
    false_claims = [
        entries[norm]
        for norm, sizes in comparison.input_bytes.items()
        if not _is_borne_out(entries[norm], comparison.kernel_calls.get(norm, []), len(sizes))
    ]
    assert false_claims == []


def test_report_shows_the_regions_that_ran_and_their_share(name):
    comparison = measures.compare(name, "training")
    report, ran = comparison.report, comparison.input_bytes.keys()
    norms = {entry.name for entry in report}
    claimed = {
        tuple(layer for layer in region if layer not in norms)
        for region in report.regions
        if norms.intersection(region) <= ran
    }
    assert claimed == comparison.regions
    assert report.fused_share == pytest.approx(measures.fused_share([name]), abs=0.01)


@pytest.mark.parametrize("with_example", [False, True], ids=["from_code", "with_example"])
def test_fold_keeps_the_output(name, with_example):
    folding = measures.fold(name, with_example)
    assert folding.difference < TOLERANCE
    assert sum(entry.status == "folded" for entry in folding.report) == len(folding.removed)


@pytest.mark.parametrize("mode", MODES)
def test_most_bytes_run_fused(mode):
    assert measures.fused_share(mode=mode) >= 0.92


def test_most_norms_fold_with_example():
    assert measures.folded_share(with_example=True) >= 0.95
