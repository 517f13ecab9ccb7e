import pytest

from tests.checkpoint.stress import stress


@pytest.mark.slow
def test_a_run_survives_kills_inside_saves_with_changes_between_them(tmp_path):
    tally = stress(tmp_path, kills=8, change_every=2)
    assert tally["inside a save"] >= 1
    assert tally["resumes"] >= 1
    assert tally["changes of blend"] + tally["changes of layout"] >= 1
