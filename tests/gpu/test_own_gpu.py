"""A rank's own buffers, gradients and draws, under CUDA graphs, fusion and NCCL."""

import pytest
import torch
from beside_ddp import mine, network
from ranks.module import test_loops_own as own
from same_as_ddp import assert_close, loss_of, rank, wrap

import layerwise

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def on_gpu(case, **options):
    with torch.device("cuda"):
        getattr(own, case)(**options)


@pytest.mark.parametrize("plan", ["data", "model", "height"])
@pytest.mark.parametrize(
    "case", [*own.CASES, own.a_restored_state_repeats_the_draws, own.a_checkpoint_updates_buffers_twice]
)
def test_on_nccl(ranks, case, plan):
    ranks(2, cuda=True).run(on_gpu, case.__name__, **own.PLANS[plan])


@pytest.mark.parametrize("strategy", ["data", "sharded"])
def test_graphs_draw_what_ddp_does(ranks, strategy):
    ranks(2, cuda=True).run(on_gpu, "draws_as_ddp", strategy=strategy)


def test_any_rank_may_evaluate_alone(ranks):
    ranks(2, cuda=True).run(on_gpu, "evaluates_without_rank_0")


def fused_draws_repeat(strategy):
    with torch.device("cuda"):
        own.own_gradients_see_the_same_dropout(strategy=strategy, fuse=True)
        model = wrap(own.dropping(), mine(0), strategy=strategy, fuse=True)
        for step in range(40):  # past the call at which the program without gradients is optimised
            state, outputs = torch.cuda.get_rng_state(), []
            for trains in (True, False) if step % 2 else (False, True):
                torch.cuda.set_rng_state(state)
                with torch.set_grad_enabled(trains):
                    outputs.append(model(mine(step)))
                if trains:
                    loss_of(outputs[-1]).backward()
            assert_close(*outputs, f"step {step}")
        assert any(runner.executor.fused and runner.recording.captured for runner in model.programs())


@pytest.mark.parametrize("strategy", ["data", "model"])
def test_fused_draws_repeat(ranks, strategy):
    ranks(2, cuda=True).run(fused_draws_repeat, strategy)


def scales_by_a_number_of_its_own():
    with torch.device("cuda"):
        model = wrap(network(), mine(0), strategy="sharded")
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        for step in range(3):
            loss_of(model(mine(step))).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
        model.module.out.weight.data.mul_(torch.tensor(1.0 + rank()))
        with pytest.raises(layerwise.LayerwiseError, match="put different values"):
            for step in range(2):
                model(mine(step))


def test_operands_on_the_gpu_are_compared_too(ranks):
    ranks(2, cuda=True).run(scales_by_a_number_of_its_own)
