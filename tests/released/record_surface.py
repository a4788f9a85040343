"""Adds this checkout's public surface to `surface.txt`. Run it on a release's code only:

    .venv/bin/pytest tests/released/record_surface.py

The list has the surfaces of commits 24b6fc4, c570d46 and e3860fa, for which this folder was copied
into their trees. No line is ever taken out.
"""

from pathlib import Path

import kvtier
from tests.released import surface


def test_record_the_surface(lab):
    assert Path(kvtier.__file__).is_relative_to(surface.ROOT)
    file = Path(__file__).with_name("surface.txt")
    facts = {*surface.commands(), *surface.settings(lab.folder), *surface.serving(lab)}
    facts.update(file.read_text().splitlines())
    file.write_text("".join(f"{fact}\n" for fact in sorted(facts)))
