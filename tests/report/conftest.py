"""Fixtures for the tests of the HTML reports."""

import pytest


@pytest.fixture
def open_report(browser):
    page, page_errors = browser.new_page(viewport={"width": 390, "height": 800}), []
    for event in ("console", "pageerror", "dialog"):
        page.on(event, lambda message: page_errors.append(message))
    page.on(
        "request",
        lambda request: request.url.startswith(("data:", "file:")) or page_errors.append(request),
    )

    def open_page(path):
        page.goto(path.absolute().as_uri())
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        assert page.evaluate("document.documentElement.scrollWidth") <= 390
        return page

    yield open_page
    page.close()
    assert not page_errors
