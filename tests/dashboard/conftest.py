"""The server, browser pages and page driver that the dashboard's tests share."""

import json
import re
import subprocess
import sys
from functools import cached_property
from pathlib import Path
from urllib.parse import urlsplit

import pytest

# Playwright's `wait_for_selector` polls at up to 500 ms, whereas an observer resolves at once.
WAIT_UNTIL_IDLE = """() => new Promise((resolve, reject) => {
    if (document.body.ariaBusy === "false") return resolve();
    const timer = setTimeout(() => reject(new Error("aria-busy is true after 120 s")), 120000);
    const observer = new MutationObserver(() => {
        if (document.body.ariaBusy !== "false") return;
        clearTimeout(timer);
        observer.disconnect();
        resolve();
    });
    observer.observe(document.body, {attributeFilter: ["aria-busy"]});
})"""


class ServerProcess:
    """A `mesa runserver adult` subprocess on a loopback port."""

    def __init__(self, directory):
        self._directory = directory

    def start_process(self, port=0):
        """Start the process. Reading `url` blocks until it listens."""
        command = [Path(sys.executable).with_name("mesa"), "runserver", "adult", "--no-browser"]
        self._process = subprocess.Popen(
            [*command, "--port", str(port)], cwd=self._directory, stdout=subprocess.PIPE, text=True
        )
        vars(self).pop("url", None)

    def stop_process(self):
        """Kill the process."""
        with self._process:
            self._process.kill()

    @cached_property
    def url(self):
        return re.search(r"http://127\.0\.0\.1:\d+/", self._process.stdout.readline())[0]


class PageDriver:
    """User actions on a dashboard page. Each waits until the page is idle and returns `self`."""

    def __init__(self, page):
        self.page = page

    @property
    def round(self):
        return int(self.get_text("status").split()[1])

    @property
    def query(self):
        return urlsplit(self.page.url).query

    def wait_until_idle(self):
        """Wait until no request is in flight and the last response is drawn."""
        self.page.evaluate(WAIT_UNTIL_IDLE)
        return self

    def get_text(self, element_id):
        """Return the visible text of the element `element_id`."""
        return self.wait_until_idle().page.inner_text(f"#{element_id}")

    def click_button(self, name):
        """Click the button whose accessible name is `name`."""
        self.page.get_by_role("button", name=name, exact=True).click()
        return self.wait_until_idle()

    def find_field(self, label, scope="main, aside"):
        """Return the locator of the field `label` within `scope`, and expand its section."""
        field = self.page.locator(scope).locator(f"[role=group][aria-label={json.dumps(label)}]")
        field.evaluate("field => field.closest('details')?.toggleAttribute('open', true)")
        return field

    def set_field(self, label, text):
        """Select or type `text` in the field `label`."""
        field = self.find_field(label)
        if field.locator("select").count():
            field.locator("select").select_option(text)
        else:
            field.locator("input").fill(text)
            self.page.keyboard.press("Enter")
        return self.wait_until_idle()

    def set_checked(self, label, choice, is_checked=True):
        """Set the checkbox `choice` of the field `label`."""
        self.find_field(label).get_by_label(choice, exact=True).set_checked(is_checked)
        return self.wait_until_idle()

    def get_checked(self, label, scope="main, aside"):
        """Return the checked values of the field `label` within `scope`."""
        checkboxes = self.find_field(label, scope).locator(":checked")
        return checkboxes.evaluate_all("inputs => inputs.map(input => input.value)")

    def get_errors(self):
        """Return the error messages by field label. That of a whole form has the key ""."""
        fields = self.wait_until_idle().page.locator(".invalid")
        return fields.evaluate_all(
            "fields => Object.fromEntries(fields.map(field => "
            "[field.ariaLabel ?? '', field.querySelector('.field-error').textContent]))"
        )

    def upload_file(self, path):
        """Choose `path` in the file input."""
        self.page.set_input_files("#file", path)
        return self.wait_until_idle()

    def download_file(self, name, output_directory):
        """Save the download `name` in `output_directory`, and return its path."""
        with self.page.expect_download() as download:
            self.click_button(name)
        download.value.save_as(output_directory / name)
        return output_directory / name

    def evaluate_plot(self, expression):
        """Return the JavaScript `expression`, in which `plot` is the main chart's element."""
        return self.wait_until_idle().page.eval_on_selector("#chart", f"plot => {expression}")


class PagePool:
    """Browser pages that tests reuse, so that Plotly stays in their HTTP and compilation caches.

    `errors` collects console errors, exceptions, dialogs and requests to any other origin.
    """

    def __init__(self, browser, url):
        self.errors = []
        self._browser, self._url = browser, url
        self._idle_pages, self._active_pages = {}, []

    def open_page(self, query="", width=1440, has_fake_clock=False):
        """Load `query` with a new session. `has_fake_clock` enables `page.clock.fast_forward`."""
        options = width, has_fake_clock
        page = self._idle_pages.pop(options, None) or self._create_page(*options)
        self._active_pages.append((options, page))
        page.goto(f"{self._url}?{query}")
        return PageDriver(page).wait_until_idle()

    def release_pages(self):
        """Reset and retain one active page for each set of options, and close the others."""
        while self._active_pages:
            options, page = self._active_pages.pop(0)
            if self._idle_pages.setdefault(options, page) is page:
                page.context.set_offline(False)
                page.mouse.move(0, 0)
                page.evaluate("sessionStorage.clear()")
            else:
                page.context.close()

    def _create_page(self, width, has_fake_clock):
        """Return a page in a new context that reports to `errors`."""
        context = self._browser.new_context(
            viewport={"width": width, "height": 844}, has_touch=width < 500
        )

        def check_console(message):
            if message.type == "error" and "net::ERR" not in message.text:
                self.errors.append(message.text)

        def check_request(request):
            if not request.url.startswith((self._url, "blob:")):
                self.errors.append(request.url)

        context.on("console", check_console)
        context.on("request", check_request)
        context.on("weberror", lambda error: self.errors.append(error.error))
        context.on("dialog", lambda dialog: self.errors.append(dialog.message) or dialog.dismiss())
        if has_fake_clock:
            context.clock.install()
        return context.new_page()


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """The shared server, which starts while the browser launches."""
    server = ServerProcess(tmp_path_factory.mktemp("server"))
    server.start_process()
    yield server
    server.stop_process()


@pytest.fixture(scope="module")
def page_pool(browser, server):
    """The pages of one module. They close with `browser`."""
    return PagePool(browser, server.url)


@pytest.fixture
def open_page(page_pool):
    """`PagePool.open_page`, which fails the test if any page reports an error."""
    yield page_pool.open_page
    page_pool.release_pages()
    errors, page_pool.errors = page_pool.errors, []
    assert errors == []
