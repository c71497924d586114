"""Shows diagnostics under their source lines, or checks them against `expected-...` comments."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

_DIAGNOSTIC = re.compile(r"(.*?):(\d+):(\d+): (error|warning|remark): (.*)")
_EXPECTED = re.compile(
    r"expected-(error|warning|remark)(-re)?\s*(?:@([+-]\d+|above|below))?\s*\{\{(.*)\}\}\s*$"
)


@dataclass(frozen=True)
class _Expectation:
    written_at: int
    line: int
    severity: str
    text: str
    is_regex: bool

    def matches(self, line: int, severity: str, message: str) -> bool:
        if (line, severity) != (self.line, self.severity):
            return False
        if not self.is_regex:
            return self.text in message
        # As in MLIR, only what stands in inner {{ }} is a regular expression.
        parts = re.split(r"\{\{(.*?)\}\}", self.text)
        pattern = "".join(f"(?:{p})" if n % 2 else re.escape(p) for n, p in enumerate(parts))
        try:
            return re.search(pattern, message) is not None
        except re.error:
            return False


def with_source_lines(messages: Sequence[str], name: str, source: str) -> Iterator[str]:
    lines = source.split("\n")
    for message in messages:
        yield message
        found = _DIAGNOSTIC.match(message)
        if found and found[1] == name and 0 < int(found[2]) <= len(lines):
            line, column = lines[int(found[2]) - 1], int(found[3]) - 1
            start = max(0, column - 80)
            yield line[start : start + 160]
            yield " " * (column - start) + "^"


def unmet_expectations(messages: Sequence[str], name: str, source: str) -> Iterator[str]:
    """An error for each diagnostic that no comment expects, and for each comment left over."""
    expected, met = _expectations(source), set[_Expectation]()
    for message in messages:
        found = _DIAGNOSTIC.match(message)
        if found is None:
            if not message.startswith("note: "):
                yield f"{name}: error: unexpected: {message}"
            continue
        matching = {each for each in expected if each.matches(int(found[2]), found[4], found[5])}
        met |= matching
        if not matching:
            yield f"{found[1]}:{found[2]}:{found[3]}: error: unexpected {found[4]}: {found[5]}"
    for each in expected:
        if each not in met:
            problem = f'expected {each.severity} "{each.text}" was not produced'
            yield f"{name}:{each.written_at}:1: error: {problem}"


def _expectations(source: str) -> list[_Expectation]:
    comments = {n: _EXPECTED.search(line) for n, line in enumerate(source.split("\n"), 1)}
    expected = []
    for number, comment in comments.items():
        if comment is None:
            continue
        line, step = number, {"above": -1, "below": 1}.get(comment[3])
        while step and comments.get(line):
            line += step
        if comment[3] and not step:
            line += int(comment[3])
        expected.append(_Expectation(number, line, comment[1], comment[4], bool(comment[2])))
    return expected
