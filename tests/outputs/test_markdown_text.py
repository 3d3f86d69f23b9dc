import getpass
import html
import re
import socket

import pytest
import samples
from tensorboard.plugin_util import markdown_to_safe_html

from lightning_gpu_doctor._outputs import markdown
from lightning_gpu_doctor._outputs.escaping import plain


def tags(text):
    return re.findall(r"<(\w+)", markdown_to_safe_html(text))


def test_the_text_tag_holds_every_advisory_and_what_was_ruled_out():
    report = samples.sick()
    text = markdown.advisories_text(report)
    for advisory in report.advisories:
        assert all(part in text for part in (advisory.code, advisory.title, advisory.evidence, advisory.fix))
    assert all(part in text for part in ("input-bound", "data.py:41", "3.1x faster", "1.1 of 16 cores"))
    assert "table" in tags(text)


def test_the_report_to_paste_is_short_and_has_hardware_and_versions():
    text = markdown.render(samples.on_gpu())
    assert "NVIDIA H100" in text and "torch 2.8.0" in text
    assert len(markdown.render(samples.many_ranks(1024))) < 3000


@pytest.mark.parametrize(
    "text", [samples.HOSTILE, "- a", "1. a", "> a", "---", "![a](b)", "[a]: b", "_a_ \\", "a #"]
)
def test_markup_stays_text(text):
    rendered = markdown.render(samples.with_text(text))
    assert tags(rendered) == tags(markdown.render(samples.with_text("word")))
    assert f"<h3>{plain(text)}</h3>" in html.unescape(markdown_to_safe_html(rendered))


@pytest.mark.parametrize(
    "text", ["a` <img src=x> `b", "``` <img src=x>", "`a``<img src=x>`", "\\`<img src=x>`"]
)
def test_backticks_open_no_way_out_of_code(text):
    assert "img" not in tags(markdown.render(samples.with_text(text)))


@pytest.mark.parametrize(
    ("text", "private"),
    [
        ("/nfs/people/x17/code/data.py", "x17"),
        ("open('/scratch/mkowalska/clips')", "mkowalska"),
        ("/tmp/mkowalska_cache", "mkowalska"),
        ("on dgx-17.lab.example", "lab.example"),
        ("/mnt/dgx-17/data", "dgx-17"),
        ("/home/colleague/data.py", "colleague"),
        ("C:\\Users\\colleague\\data.py", "colleague"),
        ("login('from-the-environment')", "from-the"),
        ("load(name, token='plainword')", "plainword"),
        ("login('hf_" + "aB3" * 10 + "')", "aB3"),
        ("get('https://name:plainword@store.example/a')", "plainword"),
        ("get('https://store.example/a?X-Amz-Signature=plainword')", "plainword"),
    ],
)
def test_nothing_private_is_in_the_report_to_paste(monkeypatch, text, private):
    monkeypatch.setenv("HOME", "/nfs/people/x17")
    monkeypatch.setenv("WANDB_API_KEY", "from-the-environment")
    monkeypatch.setattr(getpass, "getuser", lambda: "mkowalska")
    monkeypatch.setattr(socket, "gethostname", lambda: "dgx-17.lab.example")
    assert private not in markdown.render(samples.with_text(text))


def test_ordinary_words_survive_a_user_or_host_of_the_same_name(monkeypatch):
    monkeypatch.setattr(getpass, "getuser", lambda: "work")
    monkeypatch.setattr(socket, "gethostname", lambda: "train")
    assert "Loader train" in markdown.render(samples.sick())
    assert "num_workers=1 starving GPU" in markdown.render(samples.sick())
