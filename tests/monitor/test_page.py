"""The live page, in Chromium."""

import http.client
import json
import shutil
import signal
import socket
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

from paramserver import settings
from paramserver.monitor.curves import POINTS, Curves
from paramserver.protocol.transport.addresses import Address
from tests.harness import TOKEN, require
from tests.monitor.observing import WATCHED, start, status_when, stop

MARKUP = "<script>window.ran=1</script><img src=x>"
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
NO_LOOK_UPS = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    require(chromium, "needs chromium on PATH")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=[*QUIET, NO_LOOK_UPS])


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


def test_the_page_follows_a_run_and_shows_names_as_text(lab, browser):
    server, _ = start(lab, "--metric", MARKUP, workers=0)
    page, errors, asked = browser.new_page(), [], []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: asked.append(request.url))
    page.goto(url_of(server))
    expect(page.locator("#state")).to_have_text("Waiting for workers")
    stays, leaves = (
        lab.worker(server, WATCHED, "--metric", MARKUP, options=["--name", name]) for name in ("den", MARKUP)
    )
    expect(page.locator("[data-name=Workers]")).to_have_text("2")
    expect(page.locator("#curves h2")).to_contain_text(["loss", MARKUP])
    updates = page.locator("[data-name=Updates]")
    expect(updates).not_to_have_text(updates.inner_text())
    leaves.signal(signal.SIGINT)
    expect(page.locator("#workers tr.gone")).to_contain_text(f"{MARKUP} (left)")
    expect(page.locator("#events")).to_contain_text(f'("{MARKUP}") left')
    expect(page.locator("#parts")).to_contain_text("Computing")
    assert page.evaluate("window.ran") is None and page.locator("main script, main img").count() == 0
    page.set_viewport_size({"width": 360, "height": 700})
    expect(updates).not_to_have_text(updates.inner_text())
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    assert TOKEN not in fetch(url_of(server), "/state.json")[1]
    stop(lab, server, stays)
    expect(page.locator("#state")).to_contain_text("has ended")
    assert not errors and all(url.startswith(url_of(server)) for url in asked)
    page.close()


def test_after_a_million_updates_the_page_has_as_little_to_hold_and_draw(lab, browser):
    curves = Curves()
    for version in range(1, 1_000_001):
        curves.add(version, {"loss": 2.0 * version})
    [(_, points)] = curves.points()
    assert POINTS / 2 <= len(points) <= POINTS and points[-1][0] > 995_000
    assert all(value == pytest.approx(2 * version, abs=2) for version, value in points)
    for number in range(1000):
        curves.add(1, {f"metric {number}": 1.0})
    assert len(curves.points()) < 100

    server, _ = start(lab, workers=0)
    server.wait_for("Waiting for workers")
    state = json.loads(fetch(url_of(server), "/state.json")[1]) | {"curves": [["loss", points]]}
    page = browser.new_page()
    page.route("**/state.json", lambda route: route.fulfill(json=state))
    page.goto(url_of(server))
    expect(page.locator("#curves svg")).to_contain_text("800,000")
    assert page.evaluate("document.querySelectorAll('*').length") < 200
    page.close()


def test_on_loopback_it_is_read_only_and_closed_to_other_sites(lab):
    server, _ = start(lab, workers=0)
    url = url_of(server)
    assert urlsplit(url).hostname == "127.0.0.1"
    assert fetch(url, "/", Host="localhost:9000")[0] == 200
    assert fetch(url, "/state.json", Host="example.test")[0] == 403
    assert fetch(url, "/state.json", "POST")[0] == 501
    assert fetch(url, "/../page.py")[0] == 404


def test_beyond_loopback_it_needs_its_secret(lab, lan):
    here, there = lan(2).hosts
    url = url_of(lab.server(WATCHED, options=["--page", "0.0.0.0"], host=there))
    open_url, secret, _ = url.rsplit("/", 2)
    assert open_url == f"http://{there.ip}:8555" and len(secret) == 32
    script = lab.script("""
        import sys, urllib.error, urllib.request
        for url in sys.argv[1:]:
            try:
                print(urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=60).status)
            except urllib.error.HTTPError as error:
                print(error.code)
    """)
    urls = [f"{open_url}/", f"{open_url}/state.json", f"{open_url}/{'0' * 32}/state.json", f"{url}state.json", url[:-1]]
    assert lab.start("python", script, *urls, host=here).finish().split() == ["403", "403", "403", "200", "200"]


def test_a_busy_port_moves_the_page_and_off_opens_none(lab):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        server, _ = start(lab, options=["--page", port])
        assert urlsplit(url_of(server)).port != port and fetch(url_of(server), "/")[0] == 200
        status_when(server, lambda status: status["version"])
    without = lab.server(WATCHED, options=["--page", "OFF"])
    without.wait_for("Waiting for workers")
    assert "page" not in without.output.replace(str(lab.folder), "")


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
