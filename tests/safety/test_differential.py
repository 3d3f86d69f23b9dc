"""A slice of `benchmarks/differential`: generated programs behave alike with and without the doctor."""

import itertools
from importlib.util import find_spec

import pytest
from differential import faults
from differential.compare import outcomes
from differential.spec import draw

pytestmark = pytest.mark.skipif(
    not all(map(find_spec, ("lightning", "accelerate", "transformers"))), reason="needs every framework"
)


def first(count, fits):
    drawn = (spec for spec in map(draw, itertools.count()) if "compiles" not in spec.habits)
    return list(itertools.islice(filter(fits, drawn), count))


def test_generated_programs_show_no_difference(tmp_path):
    counts = {"watch": 12, "lightning": 4, "accelerate": 4, "trainer": 2, "fabric": 2, "run": 1}
    specs = [
        spec
        for name, count in counts.items()
        for spec in first(count, lambda spec, name=name: spec.integration == name)
    ]
    results = list(outcomes(specs, str(tmp_path), jobs=2))
    assert {outcome.spec.seed: outcome.differences for outcome in results if outcome.differences} == {}
    assert {outcome.spec.integration for outcome in results if outcome.watched} == set(counts)


@pytest.mark.parametrize("fault", [faults.threads_take_signals, faults.tensors_hear_of_looks])
def test_a_safeguard_that_is_taken_out_shows(tmp_path, fault):
    specs = first(3, lambda spec: spec.integration == "watch" and faults.FAULTS[fault](spec))
    assert any(outcome.differences for outcome in outcomes(specs, str(tmp_path), fault=fault.__name__))
