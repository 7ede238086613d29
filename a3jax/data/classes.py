"""A model's class names, from a text file."""

import re

from a3jax.core.errors import InputError
from a3jax.core.refusals import shortened
from a3jax.data.paths import StrPath
from a3jax.data.text import composed, read_text

_QUOTED = re.compile(r'"(.*)"')
_PROBLEMS = {
    "": "is blank",
    '"[^"]+': "opens a quote that it doesn't close",
    # A lone # may well be a class, in a set of printed characters.
    r"(#|//)\s*\S.*|```.*": "looks like a comment, {name!r}",
}
_HEADER = (
    r"(?i)(class|label|category|synset|wnid|name)s?([ _-]?(name|id|label|list)s?)?"
    r"|(.*[ _-])?(classes|labels|categories|names)|.+:|sep=."
)


def read_classes(path: StrPath) -> dict[str, int]:
    """Class numbers by name, from one name to a line. Any other line would shift the numbers after it."""
    numbers: dict[str, int] = {}
    for line in read_text(path).rstrip().split("\n"):
        quoted = _QUOTED.fullmatch(line.strip())
        name = composed(quoted[1].replace('""', '"') if quoted else line.strip())
        patterns = _PROBLEMS if numbers else _PROBLEMS | {_HEADER: "looks like a header, {name!r}"}
        problems = [problem for pattern, problem in patterns.items() if re.fullmatch(pattern, name)]
        if problems or name in numbers:
            problem = (problems[0] if problems else "repeats {name!r}").format(name=shortened(name))
            raise InputError(
                f"Line {len(numbers) + 1} of {path} {problem}. List each class once, from class 0 on, with "
                "nothing else in the file."
            )
        numbers[name] = len(numbers)
    return numbers
