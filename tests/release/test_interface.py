"""Released names, signatures and flags stay. More may be added."""

import json
from pathlib import Path

import pinned_objects
import public_interface
import pytest

CHECKOUT = Path(__file__).resolve().parents[2]
LISTS = {
    "names": public_interface.names,
    "results": lambda: public_interface.attributes(pinned_objects.results()),
    "flags": lambda: public_interface.flags(CHECKOUT),
}
# Fusion changes a program's rounding and speed, and nothing else.
CHANGED_DEFAULTS = [('["fuse", "keyword_only", "False"]', '["fuse", "keyword_only", "True"]')]


@pytest.mark.parametrize("kind", LISTS)
def test_what_was_released_is_still_there(kind):
    current = LISTS[kind]()
    files = sorted(CHECKOUT.glob(f"tests/data/release-*/{kind}.json"))
    assert files
    for file in files:
        released = file.read_text()
        for before, now in CHANGED_DEFAULTS:
            released = released.replace(before, now)
        lines = public_interface.breaks(json.loads(released), current)
        assert not lines, "\n".join([f"since {file.parent.name}:", *lines])


@pytest.mark.parametrize(
    ("later", "allowed"),
    [
        (lambda a, b=1, *, c=2, d=3: None, True),
        (lambda a, b=1, new=0, *, c=2, newer=0, d=3, **more: None, True),
        (lambda a=0, b=1, *, c=2, d=3: None, True),
        (lambda a, b, *, c=2, d=3: None, False),
        (lambda a, b=1, *, c=2: None, False),
        (lambda renamed, b=1, *, c=2, d=3: None, False),
        (lambda a, new=0, b=1, *, c=2, d=3: None, False),
        (lambda a, b=1, *, d=3, c=2: None, False),
        (lambda a, *, b=1, c=2, d=3: None, False),
        (lambda a, b=True, *, c=2, d=3: None, False),
        (lambda a, b=1, *, c=2, d=3, required: None, False),
    ],
)
def test_only_additions_to_a_signature_are_allowed(later, allowed):
    released = {"f": public_interface.signature(lambda a, b=1, *, c=2, d=3: None)}
    lines = public_interface.breaks(released, {"f": public_interface.signature(later)})
    assert len(lines) == (0 if allowed else 1)


def test_a_name_may_be_added_but_not_removed():
    assert public_interface.breaks({"old": {}}, {"new": {}}) == ["old is gone"]
