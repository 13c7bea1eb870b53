"""Text and tables in the terminal."""

import sys

import rich.table
from rich import box
from rich.console import Console

from labrig.core.shell import quote_argument
lazy from labrig.sessions.reporting.tables import Table, create_summary_table
lazy from labrig.sessions.session import Session
lazy from labrig.sessions.storage.conditions import find_parent_directory

REDIRECTED_WIDTH = 160
console = Console(markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else REDIRECTED_WIDTH)


def print_text(text: str) -> None:
    console.print(text, soft_wrap=True)


def print_table(table: Table) -> None:
    rendered = rich.table.Table(
        box=box.SIMPLE_HEAD, title=table.title, title_justify="left", pad_edge=False, collapse_padding=True
    )
    for column in table.columns:
        rendered.add_column(column, overflow="fold")
    for row in table.rows:
        rendered.add_row(*row)
    console.print(rendered)
    for note in table.notes:
        print_text(note)


def print_outcome(session: Session) -> None:
    directory = quote_argument(session.path)
    if session.status == "needs the bench":
        print_text(f"Paused. At the bench: labrig resume {directory}")
    elif session.status != "complete":
        print_text(f"Paused. `labrig compute {directory}` needs no bench. To continue: labrig resume {directory}")
    else:
        if session.results:
            print_table(create_summary_table(session.metadata, session.results))
        print_text(f"Report: {(find_parent_directory(session.store) or session.path) / 'report.html'}")
