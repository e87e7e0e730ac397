"""Checkpoints that are whole or absent, and that load on any number of ranks."""

import shutil
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ranks
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.optim import Optimizer

warnings.filterwarnings("ignore", "torch.distributed is disabled")  # one process is intended


@dataclass
class Training:
    """All that the next step depends on. Batches and learning rates follow from `step`."""

    model: nn.Module
    optimizer: Optimizer
    settings: dict[str, Any]  # the options that a resumed run must keep
    losses: Tensor  # [steps], filled as far as `step`
    counts: Tensor  # [steps, layers, experts]
    step: int = 0

    def save(self, folder: Path) -> None:
        """Writes `folder/step-N`, which all ranks must see, and only then removes older ones."""
        draft = folder / "unfinished-checkpoint"
        if ranks.is_first() and draft.exists():
            shutil.rmtree(draft)
        ranks.barrier()
        dcp.save(self._state(), checkpoint_id=draft)  # returns once all ranks' files are on disk
        if ranks.is_first():
            older = _finished(folder)
            draft.rename(folder / f"step-{self.step:08d}")
            for path in older:
                shutil.rmtree(path)
        ranks.barrier()

    def resume(self, folder: Path) -> None:
        """Loads the newest checkpoint in the folder, if there is one."""
        folder.mkdir(parents=True, exist_ok=True)  # a bad path fails now, not at the first save
        if not (finished := _finished(folder)):
            return
        newest, record = finished[-1], {"settings": dict(self.settings)}
        dcp.load(record, checkpoint_id=newest)
        for name, saved in record["settings"].items():
            if saved != (given := self.settings[name]):
                flag = "--" + name.replace("_", "-")
                raise ValueError(f"{flag} must be {saved} to resume from {newest}, got {given}")
        state = self._state()
        dcp.load(state, checkpoint_id=newest)
        set_state_dict(
            self.model,
            self.optimizer,
            model_state_dict=state["model"],
            optim_state_dict=state["optimizer"],
        )
        self.step = state["step"]

    def _state(self) -> dict[str, Any]:
        model, optimizer = get_state_dict(self.model, self.optimizer)
        return vars(self) | {"model": model, "optimizer": optimizer}


def _finished(folder: Path) -> list[Path]:
    """Oldest first. A folder without torch's metadata file is not ours to load or remove."""
    return sorted(file.parent for file in folder.glob("step-" + "[0-9]" * 8 + "/.metadata"))
