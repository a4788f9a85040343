"""All that a release made public is still there. Additions pass; a removal or a rename fails."""

from tests.released import surface

RELEASED = (surface.ROOT / "tests/released/surface.txt").read_text().splitlines()


def check(facts, *kinds):
    released = {line for line in RELEASED if line.split()[0] in kinds}
    assert {line.split()[0] for line in released} == set(kinds)
    gone = sorted(released - set(facts))
    assert not gone, "users of a release depend on these:\n" + "\n".join(gone)


def test_commands_and_their_flags_stay():
    check(surface.commands(), "command")


def test_settings_keep_their_names_defaults_and_variables(tmp_path):
    check(surface.settings(tmp_path), "setting")


def test_routes_fields_metrics_and_the_connector_stay(lab):
    check(surface.serving(lab), "route", "json", "metric", "connector")
