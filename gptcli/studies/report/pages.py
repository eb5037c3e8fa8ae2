"""The report as Markdown, LaTeX and HTML. Every string may be a user's, and is escaped."""

import base64
from html import escape
from urllib.parse import quote

from gptcli.jobs.model_card import markdown_text
from gptcli.studies.report.document import Report
from gptcli.studies.report.tables import Grid

Figures = dict[str, tuple[str, bytes]]  # by study: a file name and a PNG

_LATEX = {character: "\\" + character for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "*": "{*}",
    "±": r"$\pm$",
    "×": r"$\times$",
    "†": r"$^\dagger$",
    "λ": r"$\lambda$",
}
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c1c1c; background: #fff }
body { max-width: 78rem; margin: 2rem auto; padding: 0 1.5rem }
h2 { margin-top: 2.5rem; font-size: 1.2rem }
p, ul { max-width: 56rem }
.table { overflow-x: auto; margin: 1rem 0 }
table { border-collapse: collapse; border-block: 2px solid; font-variant-numeric: tabular-nums; font-size: 14px }
th, td { padding: .25rem .6rem; text-align: right; white-space: nowrap }
th { border-bottom: 1px solid; vertical-align: top }
th small { display: block; font-weight: normal; color: #595959 }
.word { text-align: left }
.muted { color: #666; font-style: italic }
.muted .word { padding-left: 1.6rem }
.notes { color: #444; font-size: 14px }
img { max-width: min(100%, 52rem) }
pre { overflow-x: auto; background: #f4f4f4; padding: .8rem; font-size: 12px }
summary { cursor: pointer; color: #444 }
"""


def as_markdown(report: Report, figures: Figures) -> str:
    def table(grid: Grid) -> str:
        def line(cells: list[str], mark: str = "") -> str:
            texts = ("<br>".join(map(markdown_text, cell.split("\n"))) for cell in cells)
            return "| " + " | ".join(text and f"{mark}{text}{mark}" for text in texts) + " |"

        rule = "|" + "".join(":--|" if number < grid.left else "--:|" for number in range(len(grid.header)))
        return "\n".join(
            [line(grid.header), rule, *(line(r, "*" * (n in grid.muted)) for n, r in enumerate(grid.rows))]
        )

    blocks = [f"# {markdown_text(report.title)}", "\n".join(f"- {markdown_text(line)}" for line in report.about)]
    for section in report.sections:
        blocks.append(f"## {markdown_text(section.title)}")
        if figure := figures.get(section.scores.study.name):
            blocks.append(f"![{markdown_text(section.title)}]({quote(figure[0])})")
        blocks += map(table, filter(None, [section.scores.wide(), section.claims]))
        blocks.append("\n".join(f"- {markdown_text(note)}" for note in section.notes))
        if section.commands:
            indented = "\n".join("    " + line for command in section.commands for line in command.splitlines())
            blocks += ["<details><summary>The command of each cell</summary>", indented, "</details>"]
    return "\n\n".join(filter(None, blocks)) + "\n"


def as_latex(report: Report, figures: Figures) -> str:
    def text(words: str) -> str:
        return "".join(_LATEX.get(character, character) for character in " ".join(words.split()))

    def table(grid: Grid) -> str:
        stacked = [name.split("\n") for name in grid.header]
        header = [[text(name[n]) if n < len(name) else "" for name in stacked] for n in range(max(map(len, stacked)))]
        body = [
            [rf"\textit{{{text(c)}}}" if n in grid.muted else text(c) for c in row] for n, row in enumerate(grid.rows)
        ]
        head, rest = ("".join(" & ".join(row) + " \\\\\n" for row in rows) for rows in (header, body))
        alignment = "l" * grid.left + "r" * (len(grid.header) - grid.left)
        tabular = f"\\begin{{tabular}}{{{alignment}}}\n\\toprule\n{head}\\midrule\n{rest}\\bottomrule\n\\end{{tabular}}"
        return f"\\resizebox{{\\ifdim\\width>\\linewidth\\linewidth\\else\\width\\fi}}{{!}}{{%\n{tabular}}}"

    blocks = ["% To \\input in a document that uses booktabs and graphicx.", text(" ".join(report.about))]
    for section in report.sections:
        tables = "\n\n\\medskip\n".join(map(table, filter(None, [section.scores.wide(), section.claims])))
        caption = text(" ".join([f"{section.title}.", *section.notes]))
        blocks.append(f"\\begin{{table}}[htbp]\n\\centering\\small\n\\caption{{{caption}}}\n{tables}\n\\end{{table}}")
        if figure := figures.get(section.scores.study.name):
            picture = f"\\includegraphics[width=\\linewidth]{{{figure[0]}}}\n\\caption{{{text(section.title)}.}}"
            blocks.append(f"\\begin{{figure}}[htbp]\n\\centering\n{picture}\n\\end{{figure}}")
    return "\n\n".join(blocks) + "\n"


def as_html(report: Report, figures: Figures) -> str:
    def table(grid: Grid) -> str:
        def row(cells: list[str], tag: str, is_muted: bool = False) -> str:
            parts = []
            for number, cell in enumerate(cells):
                first, *details = map(escape, cell.split("\n"))
                kind = ' class="word"' if number < grid.left else ""
                parts.append(f"<{tag}{kind}>{first}{''.join(f'<small>{line}</small>' for line in details)}</{tag}>")
            return ('<tr class="muted">' if is_muted else "<tr>") + "".join(parts) + "</tr>\n"

        body = "".join(row(cells, "td", number in grid.muted) for number, cells in enumerate(grid.rows))
        return f'<div class="table"><table>\n{row(grid.header, "th")}{body}</table></div>'

    def items(lines: list[str]) -> str:
        return '<ul class="notes">' + "".join(f"<li>{escape(line)}</li>" for line in lines) + "</ul>" if lines else ""

    blocks = [
        '<!doctype html>\n<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">',
        f"<title>{escape(report.title)}</title><style>{_STYLE}</style>\n<h1>{escape(report.title)}</h1>",
        items(report.about),
    ]
    for section in report.sections:
        blocks.append(f"<h2>{escape(section.title)}</h2>")
        if figure := figures.get(section.scores.study.name):
            picture = base64.b64encode(figure[1]).decode()
            blocks.append(f'<img alt="{escape(section.title)}" src="data:image/png;base64,{picture}">')
        blocks += [*map(table, filter(None, [section.scores.wide(), section.claims])), items(section.notes)]
        if commands := escape("\n".join(section.commands)):
            blocks.append(f"<details><summary>The command of each cell</summary><pre>{commands}</pre></details>")
    return "\n".join([*blocks, "</html>\n"])
