"""Holds a report's phases against the outside clock of job_parts."""

from job_parts import ledger

PHASES = ("fetch", "transfer", "forward", "backward", "optimizer", "validation", "checkpoint", "other")


def assert_phases(report, slack_ms=9.0):
    """Each phase holds the delays planted in it. The slack is for real work, and is below any one delay."""
    assert report.step_ms is not None
    steady = report.steps - report.startup_steps
    for phase in PHASES:
        slept_ms = [1e3 * (end_s - start_s) for name, start_s, end_s in ledger if name == phase]
        # Start-up takes its share of the delays, and a framework may read one batch ahead.
        early = (
            0
            if phase == "checkpoint"
            else round(len(slept_ms) / report.steps + 1) * (report.startup_steps + 1)
        )
        early = min(early, len(slept_ms) // 2)
        least_ms, most_ms = sum(slept_ms[early:]) / steady, sum(slept_ms) / steady + slack_ms
        assert least_ms <= report.step_ms[phase] <= most_ms, (phase, least_ms, most_ms, report.step_ms)
