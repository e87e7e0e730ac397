"""Distributed checkpoints move between numbers of ranks and layouts."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from tests.distributed.common import Model, assert_same, backward_both, shard, token_counts
from tests.distributed.pool import run_on


def step(*optimizers):
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()


def state_of(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def restore(model, folder):
    optimizer = torch.optim.AdamW(model.parameters())
    state = state_of(model, optimizer)
    dcp.load(state, checkpoint_id=folder / "sharded")
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    return optimizer


def train_and_save(ep, folder):
    single = Model()
    model = shard(copy.deepcopy(single), ep)
    optimizers = [torch.optim.AdamW(m.parameters(), lr=0.02) for m in (model, single)]
    backward_both(model, single, token_counts())
    step(*optimizers)
    dcp.save(state_of(model, optimizers[0]), checkpoint_id=folder / "sharded")
    if torch.distributed.get_rank() == 0:
        torch.save((single.state_dict(), optimizers[1].state_dict()), folder / "single.pt")


def load_and_train(ep, folder):
    single = Model()
    unbroken = torch.optim.AdamW(single.parameters())
    for target, state in zip((single, unbroken), torch.load(folder / "single.pt"), strict=True):
        target.load_state_dict(state)
    model = shard(Model(), ep)
    resumed = restore(model, folder)
    backward_both(model, single, token_counts())
    step(resumed, unbroken)
    assert_same(model.state_dict(), single.state_dict())


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize(("saved", "loaded"), [((4, 2), (2, 2)), ((2, 2), (4, 2))])
def test_checkpoints_load_on_other_ranks_and_in_one_process(saved, loaded, tmp_path):
    run_on(saved[0], train_and_save, ep=saved[1], folder=tmp_path)
    run_on(loaded[0], load_and_train, ep=loaded[1], folder=tmp_path)
    run_on(loaded[0], load_and_train, ep=None, folder=tmp_path)
    model = Model()
    restore(model, tmp_path)
    assert_same(model.state_dict(), torch.load(tmp_path / "single.pt")[0])
