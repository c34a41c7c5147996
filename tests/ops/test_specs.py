"""Python and C++ give the same numbers to the same names."""

from transformer_fp8._core import specs
from transformer_fp8._core.extension import native


def test_every_enum_agrees():
    theirs = native.enums()
    ours = {
        name: {member.name: member.value for member in getattr(specs, name)}
        for name in ("ScaleSource", "Grain", "Precision", "Recording", "Role", "Producer", "Split")
    }
    ours["Format"] = {member.name: member.value for member in specs.Fp8Format}
    ours["Engine"] = {member.name: member.value for member in specs.Engine}
    ours["Activation"] = {name.upper(): value for value, name in enumerate(specs.ACTIVATIONS)}
    for fields, size in (("ScaleField", specs.RECORD_SIZE), ("TallyField", specs.TALLY_SIZE)):
        ours[fields] = {name: getattr(specs, name) for name in theirs[fields]}
        assert len(ours[fields]) == size
    assert ours == theirs
