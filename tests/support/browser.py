from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from tests.support.needs import require_program


@contextmanager
def browser_page():
    with sync_playwright() as playwright:
        # Nothing but the server under test can be looked up or reached.
        arguments = ["--no-sandbox", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]
        browser = playwright.chromium.launch(executable_path=require_program("chromium"), args=arguments)
        page = browser.new_page(viewport={"width": 1400, "height": 1000})
        page.set_default_timeout(60_000)
        expect.set_options(timeout=60_000)
        yield page
        browser.close()
