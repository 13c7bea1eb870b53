"""Renders a table as LaTeX."""

from labrig.sessions.reporting.tables import Table

LATEX_ESCAPES = str.maketrans(
    {character: rf"\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "Δ": r"$\Delta$", "–": "--"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}", "*": "{*}"}
)


def render_latex(table: Table) -> str:
    header, *body = (
        " & ".join(cell.translate(LATEX_ESCAPES) for cell in row) + r" \\" for row in (table.columns, *table.rows)
    )
    caption = " ".join([f"{table.title}.", *table.notes]).translate(LATEX_ESCAPES)
    alignment = "l" + "r" * (len(table.columns) - 1)
    opening = [r"\begin{table}", rf"\caption{{{caption}}}", rf"\begin{{tabular}}{{{alignment}}}", r"\hline"]
    return "\n".join([*opening, header, r"\hline", *body, r"\hline", r"\end{tabular}", r"\end{table}", ""])
