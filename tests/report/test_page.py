import base64
import csv
import io
import math
import os
import re
from pathlib import Path

import numpy as np
import PIL.Image
import pytest

from deadreckon import viz
from deadreckon.report import page
from deadreckon.report.gallery import Gallery
from deadreckon.report.study import build_study

from support.browser import CHROMIUM, Browser
from support.written_runs import own_run, seeds

PAGE = Path("report.html")
MARKUP = '</script><img src=x onerror="window.hit=1">{{7*7}}'
HOSTILE = f"=1+1 $\\frac$ \x1b[31m\n\ud800{MARKUP}"
VISIBLE = "[...document.querySelectorAll('{}')].filter(e => e.getClientRects().length).length"


@pytest.fixture(scope="module")
def browser():
    if not CHROMIUM or os.name != "posix":
        pytest.skip("needs chromium on PATH")
    with Browser() as opened:
        yield opened


def picture(path, shade, side=8):
    viz.write_image(path, np.full((side, side, 3), shade, np.uint8))


def hostile_runs():
    for number, value in enumerate([HOSTILE, "_plain"]):
        rows = [{"step": step, HOSTILE: step / 2, "loss": 1.0} for step in (1, 2)]
        folder = own_run(f"runs/<b>\x1b{number}", rows, env=HOSTILE, agent=value, api_key="hunter2")
        picture(folder / "media" / '"><i id=hit>-1.png', 0)
    Path("runs/<img src=x>\x1b").mkdir()


@pytest.mark.parametrize("width", [1280, 360])
def test_the_page_works_offline_in_a_browser_and_fits_the_screen(cli, browser, width):
    for lr, scores in {1: [1, 2, 3, 4, None], 2: [5, 6, 7, 8]}.items():
        for folder in seeds(f"runs/{lr}", scores, lr=lr, remark=f"{lr}" * 90):
            picture(folder / "media/heat-40.png", 0)
    viz.write_video("runs/2/seed-1/media/episode-40.mp4", np.zeros((3, 16, 16, 3), np.uint8))
    assert cli("report", "runs").status == 0
    browser.open(PAGE, width)

    addresses = {event["request"]["url"][:5] for event in browser.seen("Network.requestWillBeSent")}
    assert addresses == {"file:", "data:"}
    assert not browser.seen("Runtime.exceptionThrown") + browser.seen("Log.entryAdded")
    assert browser.ask("document.documentElement.scrollWidth") <= width
    assert browser.ask("[...document.images].map(image => image.naturalWidth)") == [8, 8]
    play = "(video => video.play().then(() => video.videoWidth))(document.querySelector('video'))"
    assert browser.ask(play) >= 16
    shot = np.asarray(PIL.Image.open(io.BytesIO(browser.screenshot())).convert("RGB"))
    for colour in ((0x00, 0x72, 0xB2), (0xD5, 0x5E, 0x00)):
        assert (shot == colour).all(-1).sum() > 500

    assert [browser.ask(VISIBLE.format(f".by-{axis}")) for axis in ("steps", "time")] == [2, 0]
    browser.ask("document.querySelector('#by-time').click()")
    assert [browser.ask(VISIBLE.format(f".by-{axis}")) for axis in ("steps", "time")] == [0, 2]
    assert browser.ask(VISIBLE.format(".main .run")) == 9
    browser.ask("document.querySelector('.legend button').click()")
    assert browser.ask(VISIBLE.format(".main .run")) == 4
    browser.ask(
        "document.querySelector('.main .by-time')"
        ".dispatchEvent(new PointerEvent('pointermove', {clientX: innerWidth}))"
    )
    reading = browser.ask("document.querySelector('.reading').innerText").split()
    assert (reading[:3], reading[-1]) == (["4", "seconds", "lr=2,"], "6.5")


def test_names_and_values_stay_text_in_the_page(cli, browser):
    hostile_runs()
    assert cli("report", "runs", "--title", MARKUP).status == 0
    browser.open(PAGE, 1000)
    assert browser.ask("document.title") == MARKUP
    assert browser.ask("document.querySelector('h2').textContent").endswith(MARKUP)
    assert browser.ask("document.querySelectorAll('[onerror], #hit, code b, [src=x]').length") == 0
    assert browser.ask("document.scripts.length") == 1
    assert "hunter2" not in PAGE.read_text()


def test_names_and_values_stay_text_in_the_terminal_the_csv_and_the_figures(cli):
    hostile_runs()
    flags = "--metric", HOSTILE, "--csv", "t.csv", "--figures", "figures"
    ended = cli("report", "runs", *flags)
    assert ended.status == 0, ended.err
    assert "\\x1b[31m" in ended.out
    assert "\x1b" not in ended.out
    with Path("t.csv").open(newline="") as file:
        rows = list(csv.reader(file))
    assert rows[1][0].startswith("'=1+1")
    assert not any(cell.startswith("=") for row in rows for cell in row)
    figures = list(Path("figures").iterdir())
    assert len(figures) == 3
    assert all(b"/CIDFontType2" in path.read_bytes() for path in figures)


def test_figures_show_each_setting_and_a_spike_of_one_row(cli):
    for lr in (1, 2):
        rows = [{"step": step, "score": -lr + 100.0 * (lr * step == 2002)} for step in range(3000)]
        own_run(f"runs/{lr}", rows, env="Maze", lr=lr)
    assert cli("report", "runs", "--figures", "figures", "--format", "png").status == 0
    names = {"Maze-scores.png", "Maze-score-by-steps.png", "Maze-score-by-time.png"}
    assert {path.name for path in Path("figures").iterdir()} == names
    pixels = np.asarray(PIL.Image.open("figures/Maze-score-by-steps.png")).astype(int)
    warmth = pixels[..., 0] - pixels[..., 2]
    assert warmth.min() < -100
    assert warmth[: len(pixels) // 4].max() > 20
    heights = re.findall(r'class="run" d="M([\d ]+)', PAGE.read_text())[1].split()[1::2]
    assert min(map(int, heights)) < 50


@pytest.mark.parametrize(
    "values",
    [
        [],
        [0.0],
        [5.0, 5.0],
        [math.nan],
        [1.0, math.inf],
        [1e-320, 1e300],
        [-1e308, 1e308],
        [1e-320],
    ],
    ids=str,
)
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_curves_with_no_extent_or_wild_values_still_draw(cli, values):
    own_run("run", [{"step": step, "score": value} for step, value in enumerate(values)])
    ended = cli("report", "run")
    assert (ended.status, ended.err) == (0, "")
    text = PAGE.read_text()
    assert not re.search(r'(left|bottom):-?(nan|inf)| d="[^"]*(-|\d{5})', text)
    assert ('class="break' in text) == any(not abs(value) <= 1e300 for value in values)


def test_lines_are_thinned_further_and_charts_dropped_as_a_page_fills(cli, monkeypatch):
    monkeypatch.setattr(page, "_POINTS", 720)
    monkeypatch.setattr(page, "_CHARTS", 3)
    own_run("run", [{"step": s, **dict.fromkeys("abcde", s % 7)} for s in range(999)])
    cli("report", "run")
    lines = re.findall(r'class="run" d="M([\d ]+)', PAGE.read_text())
    assert len(lines) == 6
    assert all(len(line.split()) <= 2 * 20 for line in lines)
    assert "lack of room: d, e." in PAGE.read_text()
    cli("report", "run", "--plot", "e")
    assert re.findall("<figcaption>(.)", PAGE.read_text()) == ["a", "e"]


def test_the_gallery_shows_the_median_runs_newest_files_and_names_what_it_left_out():
    for shade, folder in enumerate(seeds("runs", [9, 1, 5])):
        picture(folder / "media/heat-9.png", 255)
        picture(folder / "media/heat-10.png", shade)
    media = Path("runs/seed-2/media")
    picture("private.png", 7)
    (media / "linked-1.png").symlink_to(Path("private.png").absolute())
    (media / "broken-1.png").write_text("not a picture")
    (media / "cut-1.mp4").write_bytes(b"\0\0\0\0ftyp")
    viz.write_video(media / "long-1.mp4", np.zeros((3, 16, 16, 3), np.uint8))
    [section] = build_study([Path("runs")]).sections

    gallery = Gallery(video_bytes=50)
    [shown] = gallery.exhibits(section)
    assert base64.b64decode(shown.picture.partition(",")[2]) == (media / "heat-10.png").read_bytes()
    left_out = ["broken-1.png (damaged)", "cut-1.mp4 (damaged)", "long-1.mp4 (no room)"]
    assert gallery.left_out == [f"seed-2/media/{name}" for name in left_out]
    assert [one.name for one in Gallery().exhibits(section)] == ["heat", "long"]
    assert not Gallery(picture_bytes=10).exhibits(section)
    assert [one.name for one in Gallery(videos=False).exhibits(section)] == ["heat"]
