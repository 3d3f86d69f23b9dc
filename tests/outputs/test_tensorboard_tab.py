"""Real TensorBoard on loopback, seen through a real browser."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import made_traces
import pytest
import samples
from msgspec.structs import replace
from werkzeug.test import Client

from lightning_gpu_doctor._outputs import page as report_page
from lightning_gpu_doctor._outputs import tuning_file
from lightning_gpu_doctor._outputs.folder import RunFolder
from lightning_gpu_doctor._outputs.process import this_process
from lightning_gpu_doctor._outputs.report_file import encode, load_report
from lightning_gpu_doctor._records.advice import Speedup
from lightning_gpu_doctor._records.tuning import Cure, Tuning
from lightning_gpu_doctor._runs import trace_reports
from lightning_gpu_doctor._runs.index import log_folders
from lightning_gpu_doctor._runs.tab import DoctorPlugin

playwright = pytest.importorskip("playwright.sync_api", reason="playwright is not installed")
expect = playwright.expect
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None:
        pytest.skip("no Chromium on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program)


@pytest.fixture
def page(browser):
    context = browser.new_context(viewport={"width": 1200, "height": 600}, permissions=["clipboard-read"])
    yield context.new_page()
    context.close()


@contextlib.contextmanager
def tensorboard(*options):
    command = [sys.executable, "-m", "tensorboard.main", "--host=127.0.0.1", "--port=0", *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        deadline = threading.Timer(120, server.kill)
        deadline.start()
        try:
            said = ""
            while not (address := re.search(r"http://127\.0\.0\.1:\S+", said)):
                line = server.stderr.readline()
                assert line, f"TensorBoard did not start:\n{said}"
                said += line
            yield address[0]
        finally:
            deadline.cancel()
            server.terminate()


def save(log_dir, report):
    folder = RunFolder(log_dir, "run")
    folder.write("report.json", encode(report))
    return folder


def open_tab(page, address):
    page.goto(f"{address}#gpu_doctor")
    return page.frame_locator("iframe[src*=gpu_doctor]")


def test_the_tab_shows_a_real_run_and_copies_its_cure(page, tmp_path):
    subprocess.run([sys.executable, Path(__file__).with_name("starved_loop.py"), tmp_path], check=True)
    advisory = load_report(tmp_path).advisories[0]
    assert advisory.code == "too-few-workers"
    requested = []
    page.on("request", lambda request: requested.append(request.url))
    with tensorboard(f"--logdir={tmp_path}", "--load_fast=auto") as address:
        tab = open_tab(page, address)
        expect(tab.locator("article h2").first).to_have_text(advisory.title)
        expect(page.get_by_role("tab", name="GPU Doctor")).to_be_visible()
        expect(tab.get_by_role("img", name="Step time over the run")).to_be_visible()
        expect(tab.locator("article").first).to_contain_text("time.sleep(0.005)")
        tab.get_by_role("button", name="Copy").first.click()
        expect(tab.get_by_role("button", name="Copied")).to_be_visible()
        workers = advisory.change["dataloader"]["num_workers"]
        assert f"num_workers={workers}" in page.evaluate("navigator.clipboard.readText()")
    assert all(url.startswith(address) for url in requested if url.startswith("http"))


def test_the_tab_follows_the_run_the_choice_and_the_theme_behind_a_prefix(page, tmp_path):
    save(tmp_path / "old", samples.with_text(samples.HOSTILE))
    live = save(tmp_path / "new", samples.sick())
    spec = f"--logdir_spec=<b>old:{tmp_path / 'old'},new:{tmp_path / 'new'}"
    with tensorboard(spec, "--load_fast=false", "--path_prefix=/behind/proxy") as address:
        tab = open_tab(page, address)
        tab.get_by_role("link", name="new", exact=True).click()
        tab.get_by_text("AdamW is not fused").click()
        tab.locator("body").evaluate("() => window.scrollTo(0, 400)")
        live.write("report.json", encode(replace(samples.sick(), steps=999)))
        expect(tab.locator(".gd-steps")).to_have_text("999")
        assert tab.locator("body").evaluate("() => window.scrollY") == 400
        expect(tab.locator("details[open]")).to_have_count(1)
        expect(tab.locator("details[open] > summary")).to_be_focused()
        tab.get_by_role("button", name="Copy").first.focus()
        other = replace(samples.STARVING, change={"dataloader": {"num_workers": 7}})
        live.write("report.json", encode(replace(samples.sick(), advisories=[other])))
        expect(tab.locator("button[data-copy='num_workers=7']")).to_be_focused()

        view = tab.locator("main .gpu-doctor")
        expect(view).to_have_css("color-scheme", "light")
        page.locator("app-header-dark-mode-toggle button").click()
        page.get_by_role("menuitem", name="Dark").click()
        expect(view).to_have_css("color-scheme", "dark")

        tab.get_by_role("link", name="<b>old").click()
        expect(tab.locator("h1")).to_contain_text("<img src=x onerror=alert(1)>")
        expect(tab.locator("img")).to_have_count(0)


def test_the_tab_diagnoses_and_draws_a_trace_and_explains_a_cut_one(page, tmp_path):
    job = made_traces.job_of(lambda job: job.train(kernel=f"sgemm {samples.HOSTILE}"))
    job.write(tmp_path / "good" / "a.pt.trace.json.gz")
    os.truncate(job.write(tmp_path / "cut" / "b.pt.trace.json"), 3000)
    with tensorboard("--logdir=.") as address:
        tab = open_tab(page, address)
        tab.get_by_role("link", name="trace: cut").click()
        expect(tab.locator("body")).to_contain_text("the trace is cut short")
        tab.get_by_role("link", name="trace: good/a.pt.trace.json.gz").click()
        expect(tab.locator("article h2").first).to_contain_text("The GPU computes in fp32")
        expect(tab.get_by_role("img", name="One step on the GPU")).to_be_visible()
        expect(tab.locator("main")).to_contain_text("<img src=x onerror=alert(1)>")
        expect(tab.locator("img")).to_have_count(0)


def test_the_tab_shows_a_tuning_as_text(page, tmp_path):
    gain = Speedup(2.9, 3.1, 3.3)
    kept = Cure({"dataloader": {"num_workers": 4}}, "four workers", "Set `num_workers=4`.", kept=True)
    crashed = Cure({"optimizer": {"fused": True}}, "fused=True", outcome=f"it crashed ({samples.HOSTILE})")
    tuning = Tuning(speedup=gain, cures=[replace(kept, speedup=gain), crashed])
    (tmp_path / "gpu_doctor").mkdir()
    (tmp_path / "gpu_doctor" / "tuning.json").write_bytes(tuning_file.encode(tuning))
    with tensorboard(f"--logdir={tmp_path}") as address:
        tab = open_tab(page, address)
        expect(tab.get_by_role("row", name="four workers")).to_contain_text("3.1x (2.9x to 3.3x)")
        expect(tab.get_by_role("row", name="fused=True")).to_contain_text("<img src=x onerror=alert(1)>")
        expect(tab.locator("img")).to_have_count(0)
        page.set_viewport_size({"width": 400, "height": 900})
        result = tab.get_by_role("cell", name="kept").bounding_box()
        assert result["x"] + result["width"] <= 400


def test_each_runs_state_stands_in_the_table_and_at_the_top_of_its_page(page, tmp_path):
    alive = this_process()
    reports = {
        "killed": samples.of_job(samples.sick(), finished=False, process=replace(alive, start_ticks=1)),
        "running": samples.of_job(samples.sick(), finished=False, process=alive),
        "interrupted": samples.of_job(samples.sick(), error="KeyboardInterrupt"),
        "finished": samples.of_job(samples.sick(), age_s=7 * 86400),
    }
    for state, report in reports.items():
        save(tmp_path / f"run-{state}", report)
    with tensorboard(f"--logdir={tmp_path}") as address:
        tab = open_tab(page, address)
        for state in reports:
            link = tab.get_by_role("link", name=f"run-{state}", exact=True)
            expect(link.locator("xpath=../..").locator("[data-column=state]")).to_have_text(state)
            link.click()
            expect(tab.locator("main .gd-page > :first-child .gd-tag")).to_have_text(state)
        expect(tab.locator(".gd-shown")).to_contain_text("written 7 days ago")  # the file is new


def test_one_of_200_runs_is_found_linked_and_compared(page, tmp_path):
    for number in range(200):
        report = samples.timed(samples.times(forward=10.0 + number), points=8)
        save(tmp_path / f"exp {number}", samples.of_job(report, age_s=1000 - number))
    save(tmp_path / "mine & co", samples.of_job(samples.on_gpu(), age_s=5000))
    with tensorboard(f"--logdir={tmp_path}") as address:
        tab = open_tab(page, address)
        names = tab.locator("tbody [data-column=run] a")
        expect(names.first).to_have_text("exp 199")
        tab.get_by_role("button", name="Speed").click()
        expect(names.first).to_have_text("exp 0")
        tab.get_by_role("button", name="GPU-hours back").click()
        expect(names.first).to_have_text("mine & co")
        tab.get_by_label("Search runs").fill("STARVING finished")
        expect(names).to_have_text(["mine & co"])
        names.click()
        page.reload()
        expect(names).to_have_text(["mine & co"])
        tab.get_by_label("Search runs").clear()
        expect(tab.locator(".gd-shown b")).to_have_text("mine & co")
        expect(tab.locator("h1")).to_contain_text("waits for data")

        for name in ("exp 10", "exp 0"):
            tab.get_by_label(f"Compare {name}", exact=True).check()
        expect(tab.locator("h1")).to_contain_text("B is slower than A (-50.0%")
        page.reload()
        expect(tab.locator("h1")).to_contain_text("B is slower than A (-50.0%")


def test_an_open_tab_shows_the_run_after_the_fix_and_what_it_gained(page, tmp_path):
    save(tmp_path / "project", samples.of_job(samples.sick(), age_s=60))
    with tensorboard(f"--logdir={tmp_path}") as address:
        tab = open_tab(page, address)
        expect(tab.locator("article")).to_contain_text("starving")
        save(tmp_path / "project", samples.of_job(samples.healthy()))
        expect(tab.locator(".gd-notices")).to_contain_text("3.1x faster than the last run of this job")
        expect(tab.locator(".gd-notices")).to_contain_text("num_workers: 1 -> 4")
        expect(tab.locator("main")).to_contain_text("No warnings")
        names = tab.locator("tbody [data-column=run] a")
        expect(names).to_have_text([re.compile(r"project/\d{4}-")] * 2)
        names.last.click()
        expect(tab.locator(".gd-notices")).to_contain_text("This job has a later run")
        tab.get_by_role("link", name="Compare with it.").click()
        expect(tab.locator("h1")).to_contain_text("B is 3.1x faster than A")


def test_a_fault_shows_an_error_and_never_the_previous_runs_page(page, tmp_path):
    save(tmp_path / "good", samples.of_job(samples.sick()))
    save(tmp_path / "other", samples.of_job(samples.healthy(), age_s=9))
    odd = samples.many_ranks()
    ranks = [replace(rank, rank=-1) for rank in odd.measurements.ranks]
    save(tmp_path / "odd", samples.of_job(odd, age_s=99, ranks=ranks, world_size=0))
    with tensorboard(f"--logdir={tmp_path}") as address:
        tab = open_tab(page, address)
        expect(tab.locator("h1")).to_contain_text("waits for data")
        tab.get_by_role("link", name="odd", exact=True).click()
        expect(tab.locator("main")).to_contain_text("can't be drawn")
        tab.get_by_role("link", name="good", exact=True).click()
        expect(tab.locator("h1")).to_contain_text("waits for data")
        page.context.set_offline(True)
        tab.get_by_role("link", name="other", exact=True).click()
        expect(tab.get_by_role("alert")).to_contain_text("TensorBoard does not answer")
        expect(tab.locator("main")).to_be_empty()
        page.context.set_offline(False)
        expect(tab.locator("main")).to_contain_text("No warnings")
        expect(tab.get_by_role("alert")).to_be_hidden()


def test_a_gpu_runs_file_is_readable_at_400_px(page, tmp_path):
    (tmp_path / "report.html").write_text(report_page.render(samples.on_gpu()), encoding="utf-8")
    page.set_viewport_size({"width": 400, "height": 900})
    page.goto((tmp_path / "report.html").as_uri())
    assert page.evaluate("document.documentElement.scrollWidth") == 400
    assert max(row.bounding_box()["height"] for row in page.locator(".gd-phases tr").all()) < 30


def test_the_file_follows_the_system_theme_and_copies_without_the_clipboard_api(page, tmp_path):
    (tmp_path / "report.html").write_text(report_page.render(samples.sick()), encoding="utf-8")
    page.emulate_media(color_scheme="dark")
    page.goto((tmp_path / "report.html").as_uri())
    expect(page.locator(".gpu-doctor")).to_have_css("color-scheme", "dark")
    page.evaluate("navigator.clipboard.writeText = undefined")
    page.get_by_role("button", name="Copy").first.click()
    expect(page.get_by_role("button", name="Copied")).to_be_visible()
    assert page.evaluate("navigator.clipboard.readText()") == "num_workers=4"


def plugin(log_dir):
    return DoctorPlugin(SimpleNamespace(logdir=str(log_dir), flags=None))


def test_a_damaged_report_is_explained_and_one_outside_the_log_folder_is_not_served(tmp_path):
    save(tmp_path / "outside", samples.sick())
    RunFolder(tmp_path / "logs", "run").write("report.json", b'{"schema": 1, "run')
    view = Client(plugin(tmp_path / "logs").get_plugin_apps()["/view"])
    assert "cut short" in view.get("/?run=gpu_doctor").json["error"]
    assert view.get("/?run=../outside/gpu_doctor").json == {"error": "This run has no report."}


def test_the_tab_is_inactive_without_a_report(tmp_path):
    assert not plugin(tmp_path).is_active()


def test_a_spec_may_mix_named_and_bare_folders():
    found = [(one.prefix, one.known_as(one.path)) for one in log_folders("", "a:/x,/y:z,b:memory://logs")]
    assert found == [("a", "/x"), ("", "/y:z"), ("b", "memory://logs")]


def test_a_trace_that_is_still_being_read_holds_no_request_up(tmp_path, monkeypatch):
    made_traces.job_of(made_traces.healthy).write(tmp_path / "a.pt.trace.json")
    is_read, read = threading.Event(), trace_reports._diagnosed
    monkeypatch.setattr(trace_reports, "_diagnosed", lambda files: is_read.wait(60) and read(files))
    view = Client(plugin(tmp_path).get_plugin_apps()["/view"])
    assert "pending" in view.get("/?run=trace: a.pt.trace.json").json
    is_read.set()
    while "pending" in (answer := view.get("/?run=trace: a.pt.trace.json").json):
        pass
    assert "The GPU computes 100% of the time" in answer["html"]
