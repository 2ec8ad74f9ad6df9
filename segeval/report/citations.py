"""The works that a methods paragraph cites, and its rendering as plain text, Markdown and LaTeX."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from segeval.report.latex import escape_latex
from segeval.report.markup import MARKDOWN_HEADER, escape_markdown

_ET_AL = "others"  # BibTeX's name for the omitted authors
_VENUE_FIELDS = {"article": "journal", "inproceedings": "booktitle", "book": "publisher"}


class Work(NamedTuple):
    """A bibliography entry."""

    authors: str  # "Surname, Initials", joined by " and "
    year: int
    title: str
    venue: str  # the journal, proceedings or publisher
    volume: str = ""
    pages: str = ""
    doi: str = ""
    entry_type: str = "article"  # a key of _VENUE_FIELDS

    @property
    def surnames(self) -> list[str]:
        return [author.partition(",")[0] for author in self.authors.split(" and ")]

    @property
    def key(self) -> str:
        """The BibTeX key. Its prefix prevents a repeated entry beside the user's own .bib file."""
        return f"segeval:{self.surnames[0].lower()}{self.year}"

    def format_citation(self) -> str:
        """Return the author-year citation, such as "Dice, 1945"."""
        surnames = self.surnames
        authors = f"{surnames[0]} et al." if len(surnames) > 2 else " and ".join(surnames)
        return f"{authors}, {self.year}"

    def format_reference(self) -> str:
        """Return the entry of a plain-text reference list."""
        authors = self.authors.replace(f" and {_ET_AL}", " et al.").replace(" and ", "; ")
        source = ", ".join(filter(None, [self.venue, self.volume, self.pages]))
        doi = f" doi:{self.doi}" if self.doi else ""
        return f"{authors} ({self.year}). {self.title}. {source}.{doi}"

    def format_bibtex(self) -> str:
        """Return the BibTeX entry. The title has double braces, so that styles keep its case."""
        fields = {
            "author": escape_latex(self.authors),
            "title": f"{{{escape_latex(self.title)}}}",
            _VENUE_FIELDS[self.entry_type]: escape_latex(self.venue),
            "volume": self.volume,
            "pages": escape_latex(self.pages),
            "year": self.year,
            "doi": self.doi,
        }
        lines = "".join(f"  {name} = {{{value}}},\n" for name, value in fields.items() if value)
        return f"@{self.entry_type}{{{self.key},\n{lines}}}\n"


# A sentence is unescaped text, or a list of such text and the works that are cited within it.
Sentence: TypeAlias = str | list[str | Work]


def _list_parts(sentences: Sequence[Sentence]) -> list[str | Work]:
    """Flatten `sentences` into text and works, with a space between sentences."""
    return [
        part
        for sentence in sentences
        for part in (" ", *([sentence] if isinstance(sentence, str) else sentence))
    ][1:]


def list_cited_works(sentences: Sequence[Sentence]) -> list[Work]:
    """List the works that `sentences` cite, sorted by author and year."""
    return sorted({part for part in _list_parts(sentences) if isinstance(part, Work)})


def render_plain_text(sentences: Sequence[Sentence]) -> str:
    """Return `sentences` as one unescaped paragraph with author-year citations."""
    text = ""
    for part in _list_parts(sentences):
        if not isinstance(part, Work):
            text += part
        elif text.endswith(")"):  # share the parentheses of an abbreviation
            text = f"{text[:-1]}; {part.format_citation()})"
        else:
            text += f" ({part.format_citation()})"
    return text


def render_methods_markdown(sentences: Sequence[Sentence]) -> str:
    """Return the content of methods.md: the paragraph and its reference list."""
    references = "".join(
        f"- {escape_markdown(work.format_reference())}\n" for work in list_cited_works(sentences)
    )
    paragraph = escape_markdown(render_plain_text(sentences))
    return f"{MARKDOWN_HEADER}\n{paragraph}\n\nReferences\n\n{references}"


def render_methods_latex(sentences: Sequence[Sentence]) -> str:
    """Return the content of methods.tex: the paragraph, citing the keys of references.bib."""
    paragraph = "".join(
        f"~\\cite{{{part.key}}}" if isinstance(part, Work) else escape_latex(part)
        for part in _list_parts(sentences)
    )
    return f"% Written by segeval. Cites the entries of references.bib.\n{paragraph}\n"


def render_bibtex(sentences: Sequence[Sentence]) -> str:
    """Return the content of references.bib: the works that `sentences` cite."""
    entries = (work.format_bibtex() for work in list_cited_works(sentences))
    return "\n".join(["% Written by segeval.\n", *entries])
