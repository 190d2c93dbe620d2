"""The page, live and from `paramserver show`, in Chromium."""

import http.client
import json
import math
import os
import re
import shutil
import signal
import socket
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

from paramserver import settings
from paramserver.monitor import record
from paramserver.protocol.transport.addresses import Address
from tests.harness import TOKEN, require, until
from tests.monitor.observing import WATCHED, ask, start, status_when, stop
from tests.monitor.runs import write_lines, write_run

MARKUP = "<script>window.ran=1</script><img src=x>"
# The shell is the same engine, for a fraction of the processor time.
CHROMIUM = next(filter(None, map(shutil.which, ("chromium-headless-shell", "chromium", "chromium-browser"))), None)
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
NO_LOOK_UPS = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"


@pytest.fixture(scope="module")
def browser():
    require(CHROMIUM, "needs chromium on PATH")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=[*QUIET, NO_LOOK_UPS])


def url_of(server):
    return server.wait_for(r"Live page: (\S+)")[1]


def fetch(url, path, method="GET", **headers):
    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=60)
    try:
        connection.request(method, path, headers=headers)
        response = connection.getresponse()
        return response.status, response.read().decode()
    finally:
        connection.close()


@pytest.fixture
def visit(browser):
    """Opens a page, and checks at the end that it ran no one's markup and asked no one else."""
    visits = []

    def open_page(url, **how):
        page, errors, asked = browser.new_page(**how), [], []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: asked.append(request.url))
        page.goto(url)
        visits.append((page, errors, asked, url))
        return page

    yield open_page
    for page, errors, asked, url in visits:
        assert page.evaluate("window.ran") is None and page.locator("body script, body img").count() == 0
        assert not errors and all(each.startswith(url) for each in asked)
        page.close()


def keep(page, name):
    """For a person to look at: PAGE_SCREENSHOTS=folder pytest tests/monitor/test_page.py"""
    if folder := os.environ.get("PAGE_SCREENSHOTS"):
        page.screenshot(path=Path(folder, f"{name}.png"), full_page=True)


def in_state(page, state, *said):
    expect(page.locator("#state")).to_have_text(state)
    for text in said:
        expect(page.locator("#notice")).to_contain_text(text)
    keep(page, state)


def fits_narrow_screens(page):
    for width in (844, 600, 360):
        page.set_viewport_size({"width": width, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.evaluate("[...document.querySelectorAll('dd')].every((dd) => dd.scrollWidth <= dd.clientWidth)")


def show(lab, *folders):
    command = lab.start("paramserver", "show", "--page", "127.0.0.1:0", *folders)
    return command, command.wait_for(r"page is at (\S+)")[1]


def test_the_page_follows_a_run_through_each_state_and_shows_names_as_text(lab, visit):
    arguments = ["--metric", MARKUP, "--stalled-after", 1, "--steps", 3, "--compute", 0.05]
    server, _ = start(lab, *arguments, workers=0)
    page = visit(url_of(server))
    in_state(page, "Waiting for workers", f"paramserver worker --server {server.address} --token TOKEN")
    stays, dies = (lab.worker(server, WATCHED, *arguments, options=["--name", name]) for name in ("den", MARKUP))
    expect(page.locator("[data-name=Workers]")).to_have_text("2")
    expect(page.locator("#curves h2")).to_have_text(["loss", f"val {MARKUP}", MARKUP])
    in_state(page, "Training")
    page.locator("#events span", has_text="Started").select_text()

    (lab.folder / "evaluate").touch()
    until((lab.folder / "evaluating").exists, "an epoch to end")
    dies.kill()
    expect(page.locator("#workers tr.gone")).to_contain_text(f"{MARKUP} (left)")
    expect(page.locator("#events")).to_contain_text(f'("{MARKUP}") lost its connection')
    in_state(page, "In the script")
    assert page.evaluate("getSelection().toString()") == "Started."
    state = json.loads(fetch(url_of(server), "/state.json")[1])
    [logged] = state["logged"].values()
    assert logged == state["epoch"] / 4 and dict(state["curves"])[f"val {MARKUP}"][-1] == [state["version"], logged]
    expect(page.locator("dd").nth(1)).to_have_text(f"{logged:g}")
    assert f"Logged: val {MARKUP} {logged:g}" in ask(lab, "status", server.address).finish()

    (lab.folder / "stuck").touch()
    (lab.folder / "evaluate").unlink()
    in_state(page, "Stalled", "no update for", '("den")')
    expect(page.locator("[data-name='Samples/s']")).to_have_text("\N{EN DASH}")
    assert re.search(r'(?s)Stalled.*waits for an answer.*"den"', ask(lab, "status", server.address).finish())
    assert all(TOKEN not in fetch(url_of(server), path)[1] for path in ("/state.json", "/runs.json"))
    (lab.folder / "stuck").unlink()
    in_state(page, "Training")
    expect(page.locator("#parts")).to_contain_text("Computing")
    fits_narrow_screens(page)

    # A tab in the background asks for nothing, and must still learn how the run ended.
    page.evaluate("Object.defineProperty(document, 'hidden', {value: true})")
    stop(lab, server, stays)
    in_state(page, "Finished")
    assert page.locator("#done").get_attribute("value") == "1" and page.locator("polyline").count() == 3


def test_an_open_page_outlasts_a_kill_a_restart_and_a_failure(lab, visit):
    arguments = ["--steps", 3, "--compute", 0.05]
    server, _ = start(lab, *arguments, options=["--page", "127.0.0.1:0"])
    page = visit(url_of(server), color_scheme="dark")
    server.wait_for("epoch 3 done")
    until(lambda: "joined" in (lab.folder / "run/run-record.json").read_text(), "the record")
    expect(page.locator("#curves h2")).to_have_count(3)
    server.kill()
    in_state(page, "Unreachable", "no answer since", "paramserver show")
    afterwards = visit(show(lab, "run")[1])
    in_state(afterwards, "Killed", "without a word", "--run-dir")

    again = lab.server(WATCHED, *arguments, options=["--run-dir", "run", "--page", "127.0.0.1:0"], bind=server.address)
    for each in (page, afterwards):
        in_state(each, "Training")
        expect(each.locator("#events span")).to_contain_text(["Started again", "joined"])
    (lab.folder / "failure").write_text(MARKUP)
    (lab.folder / "failure").rename(lab.folder / "fail")
    assert again.wait() == 1
    for each in (page, afterwards):
        in_state(each, "Failed", "watched.py, line", f"RuntimeError: {MARKUP}", "To resume")
        expect(each.locator("polyline")).to_have_count(3)
        assert float(each.locator("#done").get_attribute("value")) < 0.5


def test_a_parallel_run_shows_how_its_work_is_spread(lab, visit):
    script, options = WATCHED.with_name("spread.py"), ["--shares", "even", "--run-dir", "run", "--page", "127.0.0.1:0"]
    server = lab.parallel_server(script, options=options)
    page = visit(url_of(server), color_scheme="dark")
    expect(page.locator("#workers")).to_contain_text(f"paramserver worker --server {server.address} --trust KEY")
    expect(page.locator("#parallel")).to_contain_text("on the server alone, because there was no worker")
    expect(page.locator("#curves h2")).to_have_text(["loss", "val_accuracy"])
    expect(page.locator("[data-name=val_accuracy]")).to_have_text("0.75")

    expect(page.locator("[data-name=Updates]")).to_have_text(re.compile(r"\d\d"))
    (lab.folder / "preparing").write_text(f"installing {MARKUP}")
    (lab.folder / "evaluate").touch()
    in_state(page, "In the script", "no parallel call lately")
    expect(page.locator("#preparing li")).to_have_text(f"atticinstalling {MARKUP}")
    lab.bare_worker(server, options=["--name", MARKUP])
    expect(page.locator("#workers tbody td:first-child")).to_have_text(["The server", f"0 · {MARKUP}"])
    (lab.folder / "evaluate").unlink()
    expect(page.locator("#workers [data-label=Share]")).to_have_text(["8", "8"])
    expect(page.locator("#parallel dd").last).to_have_text(re.compile(r"\d\.\d\d times"))
    expect(page.locator("#parts")).to_contain_text("Waiting for workers")
    expect(page.locator("#workers .legend").last).to_have_text(re.compile(r"Computing [1-9]\d?%Link \d+%Waiting \d+%"))
    expect(page.locator("#parallel dd").first).to_have_text(re.compile("49%|50%"))
    expect(page.locator("#parallel")).to_contain_text("reads across the samples of the batch")
    server.wait_for(r"update \d+, loss [\d.e-]+, [\d,.]+ samples/s, 1 worker with (49|50)% of the work")
    keep(page, "parallel")
    said = lab.start("paramserver", "status", "--server", server.address, "--trust", server.key).finish()
    assert re.search(r"(?s)parallel.*val_accuracy 0.75.*Paced: \d+ calls spread.*rolled: 0 calls spread", said), said
    assert re.search(r"\nthe server +[\d,.]+ +\d+ +\d+%", said), said
    fits_narrow_screens(page)
    keep(page, "narrow")

    server.signal(signal.SIGTERM)
    in_state(page, "Stopped", "SIGTERM")
    server.wait()
    assert "paramserver show" in server.output
    before = (lab.folder / "run/metrics.jsonl").read_text()
    lines = [json.loads(line) for line in before.splitlines()]
    assert [line["version"] for line in lines] == list(range(1, len(lines) + 1))
    assert all(line["samples"] in (16, 20) and line["loss"] > 0 for line in lines[:-1])
    (lab.folder / "stop").touch()
    lab.parallel_server(script, options=options).finish()
    assert (lab.folder / "run/earlier-1/metrics.jsonl").read_text() == before
    assert not any(server.key.encode() in path.read_bytes() for path in lab.folder.glob("run/**/*.json*"))
    table = lab.start("paramserver", "show", "run").finish()
    assert re.search(rf"run/earlier-1 +stopped +{len(lines)} .* 0.75\nrun +finished +1 .* 0.75", table), table


def test_three_runs_share_the_charts(lab, visit):
    runs = lab.folder / "runs"
    write_run(runs / "slow", "--lr", "0.1", updates=60, loss=lambda version: 2 / version**0.5, logged={MARKUP: 0.5})
    write_run(runs / "<script>ran=1<script>", "--lr", MARKUP, updates=40, logged={MARKUP: 0.75}, error=OSError(MARKUP))
    write_lines(runs / "old", range(1, 51), lambda version: 3 / version)
    (runs / "empty").mkdir()
    command, url = show(lab)
    page = visit(url)
    loss = page.locator(".chart").first
    expect(loss.locator("polyline")).to_have_count(3)
    expect(page.locator("#problems")).to_contain_text("empty is no run directory")
    expect(page.locator("#runs th")).to_have_text(["Run", "State", "Updates", "Time", "loss", MARKUP, "--lr"])
    expect(page.locator("#runs td:last-child")).to_have_text([MARKUP, "0.1", "?"])
    page.get_by_role("button", name="loss", exact=True).click()
    expect(page.locator("#runs td:first-child")).to_have_text(["<script>ran=1<script>", "old", "slow"])
    loss.locator("svg").press("ArrowRight")
    expect(loss.locator(".read-out b")).to_have_text(["3", "2", "1"])
    page.get_by_role("button", name="<script>ran=1<script>").click()
    expect(page.locator("#notice")).to_contain_text(f"OSError: {MARKUP}")
    keep(page, "compared")
    page.get_by_label("Draw old").uncheck()
    expect(loss.locator("polyline")).to_have_count(2)
    write_run(runs / "new")
    expect(loss.locator("polyline")).to_have_count(3)
    fits_narrow_screens(page)
    command.signal(signal.SIGINT)
    command.finish()


def test_many_runs_show_their_endings_and_whole_names_at_any_width(lab, visit):
    runs, long = lab.folder / "runs", "resnet18-cifar100-cosine-warmup-mixup-seed-04"
    for number in range(6):
        write_run(runs / f"20260114-09301{number}-7ea7", "--lr", f"0.{number}", logged={"Time": (3 * number) % 7})
    write_run(runs / long, "--lr", "0.1", "--data", f"/data/{long}/train", updates=10, error=KeyboardInterrupt())
    write_run(runs / long, "--lr", "0.5", "--data", f"/data/{long}/train", version=10, loss=lambda _: 0.5)
    write_run(runs / "stopped", error=KeyboardInterrupt())
    write_run(runs / "failed", error=KeyError("val"))
    write_run(runs / "nan", loss=None, logged={"loss": math.inf}, resumable=False)
    for name, ending in (("killed", None), ("exited", record.Ending("exited", "It called exit.", record.moment()))):
        written = record.read(write_run(runs / name))
        written.starts[-1].ending, written.starts[-1].process = ending, 2**22 + 1
        written.written = record.moment(written.written.timestamp() - 10)
        record.write(runs / name, written)
    page = visit(show(lab)[1], viewport={"width": 1280, "height": 800})
    expect(page.locator("#runs .state")).to_have_text(
        ["Exited", "Killed", "Failed", "Failed", "Stopped", *["Finished"] * 7]
    )
    expect(page.locator("#runs tr", has_text="nan").locator("[data-label=loss]")).to_have_text("NaN or Inf")
    expect(lines := page.locator(".chart").first.locator("polyline")).to_have_count(11)
    assert len(set(lines.evaluate_all("(all) => all.map((line) => getComputedStyle(line).stroke)"))) == 11
    page.get_by_role("button", name="Time (logged)").click()
    expect(page.locator("[data-label='Time (logged)']")).to_have_text([*"012356", *"\N{EN DASH}" * 6])

    for width, scheme in ((1280, "light"), (390, "dark")):
        page.set_viewport_size({"width": width, "height": 800})
        page.emulate_media(color_scheme=scheme)
        expect(page.locator("#runs .stacked")).to_have_count(int(width < 1000))
        boxes = page.locator("html, #runs .scroll, #runs td, #runs th")
        assert boxes.evaluate_all("(all) => all.every((box) => box.scrollWidth <= box.clientWidth)")
        for name, said in ((long, "restart"), ("killed", "Killed. Its process"), ("nan", "The loss is NaN or Inf")):
            page.get_by_role("button", name=name, exact=True).click()
            expect(page.locator("#chosen h2")).to_have_text(name)
            expect(page.locator("#chosen h2")).to_be_in_viewport()
            expect(page.locator("main")).to_contain_text(said)
            expect(page.get_by_label(f"Draw {name}")).to_be_checked()
            expect(page.locator("#drawn")).to_have_text("The 12 ticked runs")
            keep(page, f"{name} at {width}")
            page.get_by_text("Back to all runs").click()
            expect(page.locator("#runs th").first).to_be_in_viewport()


def test_a_long_runs_spike_can_be_read_off_by_finger(lab, visit):
    write_lines(lab.folder / "old", range(1, 20_001), lambda version: 900.0 if version == 10_007 else 1 / version)
    page = visit(show(lab, "old")[1], has_touch=True, viewport={"width": 400, "height": 700})
    in_state(page, "No record", "0.1.0")
    levels, picture = page.locator(".level"), page.locator(".plot svg")
    expect(levels.last).to_have_text("1000")
    expect(page.locator("text.epoch")).to_contain_text(["epoch", "1"])
    assert page.evaluate("document.querySelectorAll('*').length") < 200
    outline = [tuple(map(float, pair.split(","))) for pair in page.locator("polygon").get_attribute("points").split()]
    picture.tap(position={"x": min(outline, key=lambda point: point[1])[0], "y": 100})
    for key in (None, "ArrowLeft", "ArrowRight", "ArrowRight"):
        if key and "highest 900" not in page.locator(".read-out").inner_text():
            picture.press(key)
    expect(page.locator(".read-out")).to_contain_text("highest 900, at 10,007")
    keep(page, "spike")
    page.get_by_text("Log scale").tap()
    expect(levels).to_contain_text(["1e-5", "0.01", "1000"])
    page.get_by_role("button", name="Time").tap()
    expect(page.locator("text.axis")).to_have_text("hours")


def test_on_loopback_it_is_read_only_and_closed_to_other_sites(lab):
    server, _ = start(lab, workers=0)
    url = url_of(server)
    assert urlsplit(url).hostname == "127.0.0.1"
    assert fetch(url, "/", Host="localhost:9000")[0] == 200
    assert fetch(url, "/state.json", Host="example.test")[0] == 403
    assert fetch(url, "/state.json", "POST")[0] == 501
    assert fetch(url, "/../page.py")[0] == 404


def test_beyond_loopback_it_needs_its_secret_which_outlasts_a_restart(lab, lan):
    require(CHROMIUM, "needs chromium on PATH")
    here, there = lan(2).hosts
    options = ["--page", "0.0.0.0", "--run-dir", "run"]
    server = lab.server(WATCHED, options=options, host=there)
    url = url_of(server)
    open_url, secret, _ = url.rsplit("/", 2)
    assert open_url == f"http://{there.ip}:8555" and len(secret) == 32
    assert secret not in (lab.folder / "run/run-record.json").read_text()
    assert (lab.folder / "run/page-address").stat().st_mode & 0o077 == 0
    launch = {"executable_path": CHROMIUM, "args": [*QUIET, "--no-proxy-server"]}
    script = lab.script(f"""
        import sys
        from playwright.sync_api import expect, sync_playwright
        with sync_playwright() as playwright:
            page = playwright.chromium.launch(**{launch}).new_page()
            print("statuses", *(page.goto(url).status for url in sys.argv[1:]))
            for state in ("Waiting for workers", "Stopped", "Waiting for workers"):
                expect(page.locator("#state")).to_have_text(state, timeout=60_000)
                print(state)
    """)
    urls = [f"{open_url}/", f"{open_url}/state.json", f"{open_url}/{'0' * 32}/state.json", f"{url}state.json", url[:-1]]
    visitor = lab.start("python", script, *urls, host=here)
    assert visitor.wait_for("statuses (.*)\nWaiting")[1] == "403 403 403 200 200"
    server.signal(signal.SIGTERM)
    visitor.wait_for("Stopped")
    server.wait()
    assert url_of(lab.server(WATCHED, options=options, host=there)) == url
    visitor.finish()


def test_a_busy_port_moves_the_page_and_off_opens_none(lab):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        server, _ = start(lab, options=["--page", port])
        assert urlsplit(url_of(server)).port != port and fetch(url_of(server), "/")[0] == 200
        status_when(server, lambda status: status["version"])
    without = lab.server(WATCHED, options=["--page", "OFF"])
    without.wait_for("Waiting for workers")
    assert " page" not in without.output


def test_an_address_of_another_machine_costs_only_the_page(lab, lan):
    server = lab.server(WATCHED, options=["--page", "10.77.0.9"], host=lan(1).hosts[0])
    server.wait_for("(?s)There is no live page.*Waiting for workers")


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        (9000, Address("127.0.0.1", 9000)),
        (":9000", Address("127.0.0.1", 9000)),
        (" HTTP://localhost:9000/\n", Address("localhost", 9000)),
        ("0.0.0.0", Address("0.0.0.0", 8555)),
        ("[::1]:5555", Address("::1", 5555)),
        (False, False),
    ],
)
def test_the_page_setting_stays_on_loopback_unless_a_host_is_named(given, meant):
    assert settings.parse("page", given, given_as="page") == meant
