"""Latency of the dashboard in headless Chromium: the first chart, and a step in each view."""

import re
import shutil
import statistics
import subprocess
import sys
import time

from playwright.sync_api import sync_playwright

VIEWS = "Rounds", "Answer", "Population", "Scores", "Beliefs", "Agent", "Audit"
# Resolves to the milliseconds from the click until the page is idle and has painted a frame.
STEP_LATENCY_SCRIPT = """() => new Promise(resolve => {
    const start = performance.now();
    document.querySelector("#step").click();
    const check = () => document.body.ariaBusy === "true" ? requestAnimationFrame(check)
        : requestAnimationFrame(() => resolve(performance.now() - start));
    check();
})"""


def run_benchmark() -> None:
    """Print the time to start the server, to show the first chart, and to draw a step."""
    if not (browser := shutil.which("chromium")):
        print("\nThe dashboard was not timed: there is no Chromium.")
        return
    print("\nThe dashboard on Adult, in headless Chromium")
    command = [sys.executable, "-m", "fairveil", "runserver", "--port", "0", "--no-browser"]
    start = time.perf_counter()
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server,
        sync_playwright() as driver,
    ):
        try:
            url = re.search(r"http\S+", server.stdout.readline())[0]
            print(f"  {'until it listens':40}{time.perf_counter() - start:7.2f} s")
            flags = ["--disable-background-networking", "--disable-component-update"]
            page = driver.chromium.launch(executable_path=browser, args=flags).new_page()
            start = time.perf_counter()
            page.goto(url)
            page.wait_for_selector("#chart .ytitle")
            print(f"  {'from opening to the first chart':40}{time.perf_counter() - start:7.2f} s")
            for view in VIEWS:
                page.goto(f"{url}?population.size=100000&view={view.lower()}")
                page.wait_for_selector("body[aria-busy=false]")
                times = []
                for _ in range(39):
                    page.wait_for_timeout(250)
                    times.append(page.evaluate(STEP_LATENCY_SCRIPT))
                label, median = f"a step of 100,000 agents: {view}", statistics.median(times)
                print(f"  {label:40}{median:7.0f} ms, and at most {max(times):.0f}")
        finally:
            server.kill()
