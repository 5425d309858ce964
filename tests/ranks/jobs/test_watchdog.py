"""What ends a rank whose replay is stuck, with a stand-in GPU."""

import copy
import os
import threading
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from pool import RankError

from layerwise.runtime.cuda.watchdog import Watchdog
from layerwise.runtime.ranks.groups import world


def watchdog(finished, seconds):
    hasty, event = copy.copy(world()), mock.Mock(query=mock.Mock(return_value=finished))
    hasty.timeout = timedelta(seconds=seconds)
    with mock.patch("torch.cuda.Event", return_value=event):
        return Watchdog(hasty, torch.device("cuda", 0)), event


def pauses_between_replays():
    dog, event = watchdog(True, 0.2)
    with mock.patch("torch.cuda.set_device"):
        for pauses in (1, 2):
            dog.replay(mock.Mock())
            for thread in threading.enumerate():
                if thread.name == "layerwise watchdog":
                    thread.join()
            assert event.query.call_count == pauses


def gets_stuck(folder, where):
    """Rank 0 waits in its launch, or after it. Rank 1 is alive, but elsewhere."""
    dog, _ = watchdog(where == "launch", 0.2)
    if dist.get_rank() == 0:
        with mock.patch("torch.cuda.set_device"), (folder / "errors").open("w") as errors:
            os.dup2(errors.fileno(), 2)
            dog.replay(mock.Mock(replay=lambda: time.sleep(60 * (where == "launch"))))
            time.sleep(60)


@pytest.mark.parametrize("where", ["launch", "gpu"])
def test_only_a_stuck_replay_ends_its_rank(doomed, tmp_path, monkeypatch, where):
    doomed(2).run(pauses_between_replays)
    monkeypatch.setattr("pool.GRACE_SECONDS", 30)
    with pytest.raises(RankError, match="rank 0: the process died"):
        doomed(2).run(gets_stuck, tmp_path, where)
    errors = (tmp_path / "errors").read_text()
    assert "timeout of 0.2 s" in errors and "rank 1 died or stopped" in errors
