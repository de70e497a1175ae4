import base64
import json
import os
import re
import shutil
import subprocess
import sys
from datetime import UTC, datetime
from xml.etree import ElementTree

import pytest
from playwright.sync_api import sync_playwright

from orchestrator.analysis.compare import compare
from orchestrator.analysis.html import comparison_page, history, report_page
from orchestrator.analysis.summary import summarise
from orchestrator.analysis.workload import weigh
from orchestrator.lake import schema
from tests.analysis.lakes import Synthetic, cases
from tests.helpers import ROOT

FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync"
)
HOSTILE = "$\\bad{$ </script><!--<script><img src=x onerror=\"document.title='ran'\"> &amp; {{ 7 }} 漢"


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        pytest.skip("needs Chromium on PATH")
    with sync_playwright() as playwright:
        context = playwright.chromium.launch_persistent_context(
            tmp_path_factory.mktemp("profile"),
            executable_path=chromium,
            args=FLAGS.split(),
            chromium_sandbox=os.geteuid() != 0,  # false adds --no-sandbox, which root needs
            offline=True,
        )
        yield context
        context.close()


@pytest.fixture
def visit(browser, tmp_path):
    """Opens a page. The test fails if it asks for anything else, logs an error or has a broken plot."""
    page, file, problems = browser.new_page(), tmp_path / "page.html", []
    page.on("request", lambda asked: asked.url.startswith(("data:", file.as_uri())) or problems.append(asked.url))
    page.on("console", lambda message: problems.append(message.text))  # which is where a blocked request shows
    page.on("pageerror", lambda error: problems.append(str(error)))

    def load(html):
        file.write_text(html, encoding="utf-8")
        page.goto(file.as_uri())
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        return page

    yield load
    page.close()
    assert not problems


@pytest.fixture
def lake(tmp_path):
    return Synthetic(tmp_path / "lake")


def report(lake):
    reader = lake.reader()
    run = reader.find("latest")
    return report_page(reader, summarise(reader, run), weigh(reader, run))


def comparison(lake):
    reader = lake.reader()
    return comparison_page(reader, compare(reader, reader.find("previous"), reader.find("latest")))


def column(page, title, section="cases"):
    at = page.locator(f"#{section} th").all_text_contents().index(title)
    return page.locator(f"#{section} td:nth-child({at + 1})").all_text_contents()


def figure(page, name):
    return page.locator(".figure", has_text=name).locator(".value").text_content()


def search(page, words):
    page.fill("#cases input", words)
    return page.text_content("#cases output")


def sort(page, title):
    page.locator("#cases").get_by_role("button", name=title, exact=True).click()
    return column(page, title)


def drawn_text(html):
    """The labels of every plot. matplotlib draws text as outlines, each after a comment that holds it."""
    parser = ElementTree.XMLParser(target=ElementTree.TreeBuilder(insert_comments=True))
    plots = [base64.b64decode(found).decode() for found in re.findall(r'svg\+xml;base64,([^"]+)', html)]
    root = ElementTree.fromstring(f"<all>{''.join(svg[svg.index('<svg') :] for svg in plots)}</all>", parser)
    return [comment.text.strip() for comment in root.iter(ElementTree.Comment)]


def test_failures_come_first_with_their_reasons_and_have_no_speedup(lake, visit):
    rows = cases(40)
    rows[7] |= {"status": "unsupported"}
    rows[20] |= {"status": "timeout", "reason": "no answer in 120 s"}
    rows[33] |= {"status": "incorrect", "reason": "3 of 64 elements differ"}
    lake.add(rows, noise=0, tags={"branch": "main"})
    page = visit(report(lake))
    assert column(page, "status")[:3] == ["incorrect", "timeout", "passed"]
    assert page.locator("#cases .note").all_inner_texts() == ["3 of 64 elements differ", "no answer in 120 s"]
    assert column(page, "speedup")[:3] == ["", "", "1.25x"]
    figures = [figure(page, name) for name in ("Speedup", "Coverage", "Pass rate", "Failures")]
    assert figures == ["1.25x", "97.5%", "94.9%", "2"]
    for fact in ("correctness 0.50", "torch 2.11.0", "H100", "branch=main"):
        assert fact in page.text_content("header")
    assert page.locator("#roofline img").count() == 2
    assert not page.locator(".banner").count()

    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_18000_cases_can_be_paged_sorted_and_searched(lake, visit):
    rows = cases(18_000)
    rows[-1] |= {"status": "crashed", "reason": "Illegal memory access"}
    lake.add(rows, noise=0)
    html = report(lake)
    assert len(html) < 5e6
    page = visit(html)
    assert page.locator("*").count() < 2000
    assert page.text_content("#cases output").endswith("25 of 18,000")
    page.click("#cases .next")
    assert page.text_content("#cases output").startswith("26")

    eager = sorted(row["reference_us"] for row in rows[:-1])
    for expected in (eager, eager[::-1]):  # as numbers, over every page, and with the missing one last both ways
        shown = [float(cell.replace(",", "")) for cell in sort(page, "eager µs")]
        assert shown == pytest.approx(expected[:25], rel=0.01)
    assert sort(page, "eager µs")[0] == ""
    assert column(page, "status")[0] == "crashed"
    assert sort(page, "case")[0].startswith("_softmax")

    assert search(page, "aten.mm.default").endswith("of 4,500")
    assert search(page, "relu model3").endswith("of 642")
    for words in ("ILLEGAL memory", "crashed", rows[-1]["case_id"], "[18000, 64]"):
        assert search(page, words).endswith("1 of 1")
        assert page.is_disabled("#cases .next")
    assert search(page, ".*") == "No match"
    assert search(page, "").endswith("of 18,000")

    lake.add(rows, noise=0)
    page = visit(comparison(lake))
    assert page.locator("*").count() < 2000
    assert search(page, "still failing").endswith("1 of 1")


def test_a_comparison_puts_the_worst_first_and_says_what_changed(lake, visit):
    rows = [row | {"reference_us": 125.0, "candidate_us": 100.0} for row in cases(40)]
    lake.add(rows, noise=0)
    for at, candidate_us in ((3, 50.0), (7, 130.0), (11, 200.0)):
        rows[at] |= {"candidate_us": candidate_us}
    rows[30] |= {"status": "error", "reason": "out of shared memory"}
    lake.add(rows, noise=0, versions={"triton": "3.7.0"})
    page = visit(comparison(lake))
    assert page.text_content("h1") == "New failures: 1 newly failing, 2 slower, 1 faster, 36 same."
    assert page.locator("#changes td").all_text_contents() == ["triton", "3.6.0", "3.7.0"]
    assert column(page, "verdict")[:4] == ["newly failing", "slower", "slower", "faster"]
    assert column(page, "change")[:4] == ["", "+100.0%", "+30.0%", "-50.0%"]
    assert "out of shared memory" in column(page, "case")[0]
    assert column(page, "operator", "operators")[:2] == ["mm", "_softmax"]
    assert column(page, "model", "models")[0] == "model2"
    assert page.locator("#times img").count() == 2
    assert sort(page, "change")[0] == "-50.0%"
    assert search(page, "newly_failing").endswith("1 of 1")


@pytest.mark.filterwarnings("error:Glyph")
def test_text_from_users_stays_text(lake, visit):
    rows = [row | dict.fromkeys(("op", "args", "family"), HOSTILE) | {"models": [HOSTILE]} for row in cases(4)]
    about = dict.fromkeys(("backend", "suite", "gpu_name", "backend_digest"), HOSTILE)
    lake.add(rows, **about)
    rows[0] |= {"status": "error", "reason": HOSTILE + "\x1b\u202e"}
    lake.add(rows, tags={HOSTILE: HOSTILE}, notes=[HOSTILE], **about)
    pages = report(lake), comparison(lake)
    assert any(label.startswith("$\\bad{$") for label in drawn_text(pages[0]))
    for html in pages:
        page = visit(html)
        assert page.locator("img:not(figure img)").count() == 0
        assert page.locator("script:not([type])").count() == 1
        assert page.text_content(".tag") == f"{HOSTILE}={HOSTILE}"
        assert f"{HOSTILE} on {HOSTILE}" in page.text_content("header")
        assert page.text_content("#cases .note").endswith(HOSTILE + "\\x1b\\u202e")
        assert page.locator("#cases summary").first.text_content() == f"{HOSTILE} {HOSTILE}"
        assert column(page, "operator", "operators") == column(page, "model", "models") == [HOSTILE]


UNTIMED = {"reference_us": None, "candidate_us": None, "timer": None}
NO_GPU = {"gpu_name": None, "copy_gb_per_s": None, "matmul_tflops": None}


@pytest.mark.parametrize(
    ("run", "speedup", "says"),
    [
        ({"change": lambda row: UNTIMED}, "none", "No case passed and was timed"),
        ({"change": lambda row: {"status": "error"}}, "none", "8 error"),
        ({"change": lambda row: {"status": "skipped", "worker": None, "wall_s": None}}, "none", "No worker has run"),
        (NO_GPU, "1.25x", "This run measured no roof"),
        ({"written": 0}, "none", "This run is unfinished (killed). It has 0 of 8 cases"),
        ({"written": 1}, "1.25x", "This run is unfinished (killed). It has 1 of 8 cases"),
    ],
    ids=["no timing", "only failures", "nothing run", "no GPU", "no rows", "one row"],
)
def test_a_run_with_little_to_show_says_so(lake, visit, run, speedup, says):
    for _ in range(2):
        lake.add(cases(8), noise=0, **run)
    page = visit(report(lake))
    assert figure(page, "Speedup") == speedup
    assert says in page.inner_text("main")
    assert not re.search(r"\b(None|nan|null|undefined)\b|1\.00x", page.inner_text("main"))
    page = visit(comparison(lake))
    assert ("is unfinished" in page.inner_text("header")) == ("written" in run)
    assert not re.search(r"\b(None|nan|null|undefined)\b", page.inner_text("main"))


def test_history_takes_the_latest_comparable_runs_over_the_cases_they_share(lake):
    rows = cases(8)
    alike = [lake.add(rows[:4], noise=0) for _ in range(31)]
    lake.add(rows, gpu_name="A100")
    lake.add(rows, backend="eager")
    slow = [row | {"candidate_us": row["candidate_us"] * 2} for row in rows[:3]]
    alike.append(lake.add([*slow, rows[3] | {"status": "error"}, *rows[4:]], noise=0))
    alike.append(lake.add(rows[:4], noise=0))
    reader = lake.reader()
    found = history.gather(reader, reader.find("latest"))
    assert [row["run_id"] for row in found] == alike[-31:]
    figures = [found[-2][name] for name in ("shared", "failed", "speedup", "candidate", "eager")]
    assert figures == pytest.approx([4, 1, 0.625, 1, 0])


def test_activity_has_a_lane_for_each_worker_and_leaves_out_the_pause_before_a_resume(lake):
    later = datetime(2030, 1, 1, tzinfo=UTC)
    run_id = lake.add(cases(8), change=lambda row: {"measured_at": later} if row["worker"] == 3 else {}, written=8)
    start = lake.reader().find(run_id).start
    resume = start | {"event": "resume", "occurred_at": later}
    lake.write("runs", run_id, schema.build("runs", [resume]), part=1)
    assert {"worker 0", "worker 3", "seconds from the first case"} <= set(drawn_text(report(lake)))


def test_both_verbs_write_a_page_without_torch_ray_or_pyplot(lake, tmp_path):
    lake.add(cases(8), noise=0)
    lake.add(cases(8), noise=0)
    verbs = [["report"], ["compare", "previous", "latest"]]
    commands = [[*verb, "--html", str(tmp_path / f"{verb[0]}.html"), lake.uri] for verb in verbs]
    script = """import json, sys
from orchestrator.cli import main
assert not any(map(main, json.loads(sys.argv[1])))
assert not {"torch", "ray", "matplotlib.pyplot"} & set(sys.modules)"""
    subprocess.run([sys.executable, "-c", script, json.dumps(commands)], cwd=ROOT, check=True)
    assert [file.read_bytes()[:15] for file in tmp_path.glob("*.html")] == [b"<!doctype html>"] * 2
