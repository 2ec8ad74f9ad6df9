"""Rendering of results as HTML, charts, workbooks, and tables for papers and CI."""
