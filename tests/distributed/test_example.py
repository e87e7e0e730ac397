"""The training example on several ranks, and its checkpoints."""

import importlib
import os
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp

from tests.distributed.common import on_four, on_two
from tests.distributed.pool import SECONDS, run_on
from tests.support import machine

EXAMPLES = Path(__file__).parents[2] / "examples"
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
TINY = [
    *"--layers 1 --hidden 32 --heads 2 --intermediate 16 --num-experts 4 --context 16".split(),
    *"--batch 8 --steps 6 --dtype float32 --device cpu --no-plot".split(),
    *("--text", __file__),
]


def train(*options):
    with mock.patch.object(sys, "path", [str(EXAMPLES), *sys.path]):
        return importlib.import_module("train_moe").main([*TINY, *map(str, options)])


def assert_same_run(run, expected):
    assert torch.equal(run.losses, expected.losses) and torch.equal(run.counts, expected.counts)
    assert run.held_out_loss == expected.held_out_loss


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def check_resuming(folder, *options):
    unbroken = train(*options)
    options += ("--checkpoint", folder, "--save-every", 2)
    assert len(train(*options, "--stop-at", 3).losses) == 3
    assert names(folder) == ["step-00000003"]
    with mock.patch.object(dcp, "save", wraps=dcp.save) as save:
        assert_same_run(train(*options), unbroken)
    assert [call.args[0]["step"] for call in save.call_args_list] == [4, 6]
    return unbroken


def test_resuming_in_one_process(tmp_path):
    unbroken = check_resuming(tmp_path)
    assert_same_run(train("--checkpoint", tmp_path), unbroken)  # with no step left to take


@on_four
def test_resuming_with_expert_parallelism(ranks, tmp_path):
    run = check_resuming(tmp_path, "--expert-parallel", 2)
    torch.testing.assert_close(run.losses, train().losses)


def test_a_failed_save_leaves_the_last_checkpoint(tmp_path):
    train("--checkpoint", tmp_path, "--stop-at", 2)
    real_save = dcp.save

    def fill_the_disk(state, checkpoint_id):
        real_save(state, checkpoint_id=checkpoint_id)
        for shard in checkpoint_id.glob("*.distcp"):
            os.truncate(shard, 100)
        raise OSError("no space left")

    with mock.patch.object(dcp, "save", fill_the_disk), pytest.raises(OSError, match="no space"):
        train("--checkpoint", tmp_path)
    assert_same_run(train("--checkpoint", tmp_path), train())
    assert names(tmp_path) == ["step-00000006"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--top-k", "1"], "--top-k must be 2 to resume from"),
        (["--expert-parallel", "2"], "must divide the number of ranks that torchrun started, 1"),
        (["--expert-parallel", "1", "--experts", "loop"], "needs --experts moe, got loop"),
    ],
)
def test_bad_options_get_a_message(options, message, tmp_path, capsys):
    train("--checkpoint", tmp_path, "--stop-at", 1)
    with pytest.raises(SystemExit):
        train("--checkpoint", tmp_path, *options)
    assert message in capsys.readouterr().err
    assert names(tmp_path) == ["step-00000001"]


@pytest.mark.parametrize("experts", ["grouped", "loop"])
@on_two
def test_the_other_experts_train_alike_under_fsdp(ranks, experts):
    torch.testing.assert_close(train("--experts", experts).losses, train().losses)


def stop_halfway(folder):
    train("--checkpoint", folder, "--stop-at", 3, "--expert-parallel", 4)


def test_torchrun_resumes_from_another_number_of_ranks(tmp_path):
    """Two ranks on a CPU; one on a GPU, where it runs NCCL."""
    run_on(4, stop_halfway, folder=tmp_path)
    ranks = machine.sized("2", "1")
    command = [
        *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", ranks),
        *"--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1".split(),
        *(EXAMPLES / "train_moe.py", *TINY, "--device", machine.DEVICE.type),
        *("--expert-parallel", ranks, "--checkpoint", tmp_path),
    ]
    search_path = os.pathsep.join([str(EXAMPLES.parent), os.environ.get("PYTHONPATH", "")])
    settings = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "PYTHONPATH": search_path}
    with subprocess.Popen(
        command, env=os.environ | settings, stdout=subprocess.PIPE, text=True
    ) as launcher:
        try:
            output, _ = launcher.communicate(timeout=2 * SECONDS)
        finally:
            launcher.terminate()  # unlike a kill, this lets it stop its ranks
    assert launcher.returncode == 0
    assert output.count("resuming after step 3") == 1
    # Not exactly equal: each rank's balance loss is over its own tokens.
    (loss,) = re.findall(r"held-out loss: ([\d.]+)", output)
    assert float(loss) == pytest.approx(train().held_out_loss, rel=2e-3)
