import re
from html.parser import HTMLParser

import pytest
import samples
from msgspec.structs import replace

from lightning_gpu_doctor._outputs import charts, markdown, page
from lightning_gpu_doctor._outputs.escaping import plain
from lightning_gpu_doctor._records.advice import StepTimes
from lightning_gpu_doctor._records.report import Point


class Parsed(HTMLParser):
    def __init__(self, document):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(document)

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, [name for name, _ in attrs]))

    def handle_data(self, data):
        self.text += "" if self.lasttag == "style" else data


def test_conclusions_come_before_pictures_and_the_environment_last():
    text = Parsed(page.render_embedded(samples.on_gpu())).text
    parts = ["input-bound", "starving GPU", "soundfile.read", "Copy", "over the run", "GPU utilization"]
    parts += ["GPU memory", "each worker", "Predicted speed", "Ruled out", "NVIDIA H100"]
    places = [text.index(part) for part in parts]
    assert places == sorted(places)


@pytest.mark.parametrize("report", samples.all_kinds())
def test_the_file_needs_nothing_else_and_holds_the_embedded_view(report):
    document = page.render(report)
    assert not {"src", "href"} & {name for _, names in Parsed(document).elements for name in names}
    assert "url(" not in document and page.render_embedded(report) in document


def test_absent_figures_are_left_out():
    text = Parsed(page.render_embedded(samples.healthy())).text
    assert "No warnings" in text and not re.search("GPU (utilization|idle|memory)|faster GPU|None", text)
    assert "No training steps" in page.render(samples.empty())


def test_markup_stays_text():
    hostile, harmless = (Parsed(page.render(samples.with_text(text))) for text in (samples.HOSTILE, "word"))
    assert hostile.elements == harmless.elements
    assert plain(samples.HOSTILE) in hostile.text and not {"\x1b", "\u202e"} & set(hostile.text)


def test_a_notebook_gets_no_script_and_no_style_that_leaks():
    view = samples.sick()._repr_html_()
    style = re.sub(r"/\*.*?\*/|@media[^{]*{|\([^()]*\)", "", re.search("(?s)<style>(.*)</style>", view)[1])
    selectors = [part.strip() for rule in re.findall(r"([^{}]+){", style) for part in rule.split(",")]
    assert selectors and all(selector.startswith(".gpu-doctor") for selector in selectors)
    assert "<script" not in view


def test_a_thousand_ranks_make_a_small_page_that_still_shows_the_slow_one():
    report = samples.many_ranks(1024)
    assert len(page.render(report)) < 100_000
    assert charts.rank_chart(report).tips[0][1].startswith("Rank 3:")


def line_of(percents):
    values = [{} if percent is None else {"gpu/utilization_percent": percent} for percent in percents]
    history = [Point(n, 1, StepTimes(1.0), value) for n, value in enumerate(values)]
    (chart,), _ = charts.curves(replace(samples.sick(), history=history))
    return dict(chart.paths)["gd-line"]


def test_a_curve_is_whole_between_its_readings():
    assert line_of([None, 50.0, None, 100.0, None]) == "M0.0 50.0L30.0 50.0L70.0 0.0H100.0"


def test_a_curve_ends_soon_after_its_readings_do():
    assert line_of([50.0, 50.0, *[None] * 8]).endswith("L15.0 50.0H50.0")


def test_a_page_and_a_text_from_mid_run_say_so_first():
    report = samples.of_job(samples.sick(), finished=False)
    dated = f"as of step 480, {report.written_at[:10]}"
    for text in (Parsed(page.render_embedded(report)).text, markdown.advisories_text(report)):
        assert text.index(dated) < text.index("starving")


@pytest.mark.parametrize("steps", [[0], [5, 5, 5], [9, 3, 4], [0, 0, 1], [10, 10**9]])
def test_any_step_axis_can_be_drawn(steps):
    history = [Point(step, 1, StepTimes(0.0), {"host/cores_used": 0.0}) for step in steps]
    report = replace(samples.sick(), step_ms=StepTimes(0.0), history=history)
    ticks = charts.step_chart(report).x_ticks
    assert ticks and all(0 <= at <= 100 for at, _ in ticks)
    assert charts.curves(report)[1][0].remark == "0"
