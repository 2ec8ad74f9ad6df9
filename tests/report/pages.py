"""Helpers that read an open report."""


def read_column(page, heading):
    position = page.locator(".rows th").all_inner_texts().index(heading) + 1
    return page.locator(f".rows td:nth-child({position})").all_inner_texts()
