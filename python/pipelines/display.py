"""Highlighted IR and diffs for notebooks. Styles are inline, and suit light and dark themes."""

import difflib
import html
import re
from collections.abc import Iterator, Sequence

_TOKENS = re.compile(
    r"(?P<kpad>[#\"]?kpad\.\w+\"?)|(?P<string>\"[^\"]*\")|(?P<value>%[\w#]+)"
    r"|(?P<type>\b(?:tensor|memref|vector)(?=&lt;))|(?P<op>\b[a-z_]+(?:\.[a-z_0-9]+)+\b)"
)
_STYLES = {
    "kpad": "color:#d9480f;font-weight:bold",
    "string": "color:#2f9e44",
    "value": "color:#1c7ed6",
    "type": "color:#0c8599",
    "op": "color:#9c4dcc",
}
_LINE_STYLES = {"+": "background:#2ea04330", "-": "background:#f8514930", "@": "opacity:.6"}
_VALUE = re.compile(r"%[\w#]+")
_CONTEXT_LINES = 2


def listing_html(text: str) -> str:
    return _block(_highlighted(text))


def diff_lines(before: str, after: str) -> Iterator[str]:
    old, new = before.splitlines(), after.splitlines()
    # One new op renumbers every later value, and a new region indents its ops.
    a, b = ([_VALUE.sub("%", line.strip()) for line in lines] for lines in (old, new))
    matcher = difflib.SequenceMatcher(None, a, b, autojunk=len(old) > 2000)
    for hunk in matcher.get_grouped_opcodes(_CONTEXT_LINES):
        (_, old_start, _, new_start, _), (_, _, old_end, _, new_end) = hunk[0], hunk[-1]
        yield f"@@ -{old_start + 1},{old_end - old_start} +{new_start + 1},{new_end - new_start} @@"
        for kind, old_start, old_end, new_start, new_end in hunk:
            if kind != "equal":
                yield from (f"-{line}" for line in old[old_start:old_end])
            yield from (f"{' ' if kind == 'equal' else '+'}{n}" for n in new[new_start:new_end])


def step_html(name: str, diff: Sequence[str], remarks: Sequence[str], is_open: bool) -> str:
    added, removed = (sum(line[0] == sign for line in diff) for sign in "+-")
    summary = f"+{added} &minus;{removed}" if diff else "no change"
    lines = "".join(
        f'<div style="{_LINE_STYLES.get(line[0], "")}">{_highlighted(line)}</div>' for line in diff
    )
    notes = "".join(f"<div><i>{html.escape(remark)}</i></div>" for remark in remarks)
    return (
        f"<details{' open' * is_open}><summary><b>{html.escape(name)}</b> {summary}</summary>"
        f"{notes}{_block(lines) if diff else ''}</details>"
    )


def _block(contents: str) -> str:
    return f'<pre style="white-space:pre-wrap;font-size:12px;line-height:1.4">{contents}</pre>'


def _highlighted(text: str) -> str:
    def paint(token: re.Match[str]) -> str:
        return f'<span style="{_STYLES[str(token.lastgroup)]}">{token[0]}</span>'

    escaped = html.escape(text, quote=False)
    return _TOKENS.sub(paint, escaped)
