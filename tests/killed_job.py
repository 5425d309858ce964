"""A job of three torchrun agents on loopback, whose ranks are killed at random moments. It saves after every step.

Each attempt resumes under another plan. The agents and their workers are forks of this script's process, which has
imported everything, so that a restart takes little more than torchrun's rendezvous.
"""

import itertools
import json
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.run import main as torchrun

import layerwise
from layerwise.runtime.checkpoint import has_checkpoint

NODES = 3
LONGEST_LIFE = 1.5  # of the time that a step and its save take, so that a kill can hit any part of them
LAST_STEPS = 3


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 384), nn.Tanh(), nn.Linear(384, 192), nn.Tanh(), nn.Linear(192, 8)).double()


def batch(step, rank):
    return torch.randn(8, 64, generator=torch.Generator().manual_seed(NODES * step + rank), dtype=torch.float64)


def train(model, optimizer, batches):
    optimizer.zero_grad()
    model(torch.cat(batches)).sin().mean().backward()
    optimizer.step()


def attempt(folder, kills, number):
    rank = int(os.environ["RANK"])
    (folder / f"count.{number}.{rank}").write_text(os.environ["TORCHELASTIC_RESTART_COUNT"])
    if number % 2 == 0:
        dist.init_process_group("gloo")
    strategy = ("model", "sharded", "data", f"random:{number}")[number % 4]
    model = layerwise.parallelize(network(), (batch(0, 0),), cluster=f"cpu:{NODES}", strategy=strategy, fuse=False)
    optimizer = torch.optim.AdamW(model.parameters(), eps=1e-4)
    finished = max((int(path.suffix[1:]) for path in folder.glob("finished.*")), default=0)
    done = layerwise.load(folder / "run", model, optimizer) if has_checkpoint(folder / "run") else 0

    def keep_weights(name, step, ahead):
        if weights := layerwise.full_state_dict(model):
            torch.save({"step": step, "ahead": ahead, "weights": weights}, folder / f"weights.{name}")

    keep_weights(number, done, done - finished)
    chance, saving = random.Random(number), threading.Event()
    victim, life, start = chance.randrange(NODES), chance.uniform(0, LONGEST_LIFE), time.monotonic()

    def kill():
        (folder / f"kill.{number}").write_text(json.dumps(saving.is_set()))
        os.kill(os.getpid(), signal.SIGKILL)

    for step in itertools.count(done) if number < kills else range(done, done + LAST_STEPS):
        train(model, optimizer, [batch(step, rank)])
        if step == done + 1 and rank == victim and number < kills:
            threading.Timer(life * (time.monotonic() - start), kill).start()
        saving.set()
        layerwise.save(folder / "run", model, optimizer, extra=step + 1)
        saving.clear()
        (folder / f"finished.{step + 1}").touch()
    keep_weights("last", done + LAST_STEPS, 0)


def worker(folder, kills):
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # as in a new process: a fork has its agent's handler
    number = len(list(folder.glob("kill.*")))
    try:
        attempt(folder, kills, number)
    except Exception:
        if not (folder / f"kill.{number}").exists():
            (folder / f"failed.{os.getpid()}").touch()
        elif number % 3 == 0:
            time.sleep(600)  # stuck, as in NCCL. Its agent restarts it without counting a failure.
        raise


def agent(folder, kills, ports):
    rendezvous = "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{ports.get()}", "--rdzv-conf=is_host=0"
    nodes = f"--nnodes={NODES}", "--local-addr=127.0.0.1", f"--max-restarts={kills}", f"--log-dir={folder}/logs"
    torchrun([*rendezvous, *nodes, "--start-method=fork", "--run-path", __file__, str(folder), str(kills)])


def run_agents(folder, kills):
    layerwise.find_plan(network(), (batch(0, 0),), cluster=f"cpu:{NODES}", strategy="data")  # for what it imports
    context = multiprocessing.get_context("fork")
    ports = context.SimpleQueue()
    agents = [context.Process(target=agent, args=(folder, kills, ports)) for _ in range(NODES)]
    for process in agents:
        process.start()
    endpoint = dist.TCPStore("127.0.0.1", 0, is_master=True)
    for _ in agents:
        ports.put(endpoint.port)
    for process in agents:
        process.join()
    return any(process.exitcode for process in agents)


def run_with_kills(folder, kills):
    """Runs the job to its end, and compares the weights that each attempt began with to an unbroken run's."""
    command, log = [sys.executable, __file__, folder, str(kills)], folder / "log"
    # The workers' import of layerwise happens before the forks, and must see what torchrun would set for it.
    settings = {"GLOO_SOCKET_IFNAME": "lo", "TORCHELASTIC_MAX_RESTARTS": str(kills)}
    with log.open("w") as errors:
        job = subprocess.Popen(command, stderr=errors, env=os.environ | settings, start_new_session=True)
    try:
        job.wait(120 + 30 * kills)
    except BaseException:
        os.killpg(job.pid, signal.SIGKILL)
        raise
    assert job.returncode == 0, log.read_text()[-6000:]
    records = sorted(map(torch.load, folder.glob("weights.*")), key=lambda record: record["step"])
    plain, done, difference = network(), 0, 0.0
    optimizer = torch.optim.AdamW(plain.parameters(), eps=1e-4)
    for record in records:
        for step in range(done, record["step"]):
            train(plain, optimizer, [batch(step, rank) for rank in range(NODES)])
        done = record["step"]
        difference = max(
            difference, *((record["weights"][n] - p).abs().max().item() for n, p in plain.named_parameters())
        )
    in_a_save = [json.loads(path.read_text()) for path in folder.glob("kill.*")]
    counts = [{path.read_text() for path in folder.glob(f"count.{number}.*")} for number in range(kills + 1)]
    return {
        "kills": len(in_a_save),
        "during a save": sum(in_a_save),
        "between its commit and its end": sum(record["ahead"] > 0 for record in records),
        "restarts that the agents counted differently": sum(len(own) > 1 for own in counts),
        "ranks that failed with no kill": len(list(folder.glob("failed.*"))),
        "steps": done,
        "weights compared": len(records),
        "checkpoints lost": sum(record["ahead"] < 0 for record in records),
        "largest difference": difference,
    }


if __name__ == "__main__":
    arguments = Path(sys.argv[1]), int(sys.argv[2])
    if "TORCHELASTIC_RUN_ID" in os.environ:
        worker(*arguments)
    else:
        sys.exit(run_agents(*arguments))
