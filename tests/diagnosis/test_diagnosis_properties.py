import re
from importlib.resources import files
from pathlib import Path

from cpu_records import Feed, Line, Stretch, measured, report_of
from hypothesis import given, settings
from hypothesis import strategies as st

import lightning_gpu_doctor
from lightning_gpu_doctor import load_report
from lightning_gpu_doctor._diagnosis.diagnose import diagnose
from lightning_gpu_doctor._outputs.report_file import encode
from lightning_gpu_doctor._records.codes import CODES
from lightning_gpu_doctor._records.names import PHASES

_MS = st.one_of(st.just(0.0), st.floats(0.001, 5000))
_SHARE = st.floats(0, 1)
_FIXTURES = Path(__file__).parents[1] / "fixtures"


@st.composite
def runs(draw):
    ms = {phase: draw(_MS) for phase in PHASES} | {"forward": draw(st.floats(0.01, 5000))}
    line = Line(
        "forward", ms["forward"] * draw(_SHARE), interpreter=draw(_SHARE), in_loop=draw(st.booleans())
    )
    feed = Feed(draw(st.integers(0, 40)), draw(_MS), draw(_MS), totals={"passes": draw(st.integers(0, 40))})
    stretch = Stretch(ms, [line], {"validations": 1, "checkpoints": 1}, runqueue=draw(st.floats(0, 0.9)))
    return measured([stretch] * draw(st.integers(1, 4)), [feed], cores=draw(st.sampled_from([1, 2, 64])))


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(runs())
def test_any_run_keeps_the_promises(run):
    report = diagnose(run)
    assert abs(sum(report.step_ms[phase] for phase in PHASES) - report.step_ms.total) < 0.01
    for advisory in report.advisories:
        gain = advisory.speedup
        assert gain is None or gain.low <= gain.expected <= gain.high
        assert advisory.severity == "info" or gain.expected >= 1.1
    codes = [advisory.code for advisory in report.advisories]
    assert len(set(codes)) == len(codes)
    assert len({"too-few-workers", "too-many-workers", "cpu-limited", "slow-storage"} & set(codes)) <= 1
    assert not set(codes) & {entry.code for entry in report.ruled_out}


def test_too_few_steps_give_no_verdict():
    run = measured([Stretch({"fetch": 100}, fields={"steps": 2})])
    assert (diagnose(run).verdict, diagnose(run).advisories) == ("inconclusive", [])


def test_stored_measurements_give_the_same_diagnosis_again(tmp_path):
    report = report_of(Stretch({"fetch": 45.8}), [Feed(1, 4, 62)])
    (tmp_path / "report.json").write_bytes(encode(report))
    assert diagnose(load_report(tmp_path).measurements).advisories == report.advisories


def test_a_schema_1_report_loads_and_can_be_diagnosed_again():
    report = load_report(_FIXTURES / "report-schema-1.json")
    assert (report.schema, report.verdict, report.advisories[0].code) == (1, "input-bound", "too-few-workers")
    assert diagnose(report.measurements).advisories[0].code == "too-few-workers"


def test_every_code_has_a_rule_and_a_section():
    page = files("lightning_gpu_doctor").joinpath("advisories.md").read_text()
    assert re.findall(r"^## `(.+)`$", page, re.MULTILINE) == list(CODES)
    rules = "".join(
        path.read_text() for path in Path(lightning_gpu_doctor.__file__).parent.glob("_diagnosis/**/*.py")
    )
    assert set(re.findall(r'Finding\(\s*"([a-z-]+)"', rules)) == set(CODES)
