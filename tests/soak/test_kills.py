"""`./run soak -k kills -s` also prints the counts."""

from killed_job import run_with_kills


def test_100_kills_lose_no_finished_checkpoint(tmp_path):
    found = run_with_kills(tmp_path, 100)
    print(found)
    assert (found["kills"], found["weights compared"], found["checkpoints lost"]) == (100, 102, 0)
    assert found["during a save"] > 0
    assert found["ranks that failed with no kill"] == 0
    assert found["largest difference"] < 1e-9
