"""One line of the table of runs. docs/many-runs.md describes each field."""

from __future__ import annotations

from msgspec import Struct


class RunRow(Struct, frozen=True, kw_only=True):
    run: str
    path: str
    run_id: str | None = None
    script: str | None = None
    state: str
    started_at: str | None = None
    written_at: str | None = None
    verdict: str | None = None
    steps: int | None = None
    step_ms: float | None = None
    samples_per_s: float | None = None  # of all ranks
    ranks: int | None = None
    gpus: int | None = None
    advisory: str | None = None
    advisory_title: str | None = None
    speedup: float | None = None
    hours_back: float | None = None
    gpu_hours_back: float | None = None
    previous_path: str | None = None  # of the last run of the same job
    speedup_over_previous: float | None = None
    change: str | None = None  # faster, slower or same
    differences: list[str] = []
    copy_of: str | None = None  # the path of the same run elsewhere
    error: str | None = None  # why the report can't be read
