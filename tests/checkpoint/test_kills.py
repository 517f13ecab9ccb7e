from tests.checkpoint.stress import stress


def test_a_run_survives_kills_inside_saves(tmp_path):
    tally = stress(tmp_path, kills=8)
    assert tally["inside a save"] >= 1
    assert tally["resumes"] >= 1
