"""TRL's own `GRPOTrainer` on given rollouts, and the search for its fastest settings.

These always hold, since each saves it time: no reference model, no pass for old logprobs, no load-balancing loss, no
padding to a multiple, no logging, and its fused head. It replays neither routes nor supports. Liger has no kernels for
Granite's MoE.
"""

import copy
import gc
import math
import sys
import tempfile
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import PrinterCallback, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from benchmarks.granite import GROUP_SIZE
from benchmarks.timing import Reading, duration, measuring, sized
from replay.rollouts import Experience
from trainers.quickstart.task import build_tokenizer

_BESIDES_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass(frozen=True)
class Settings:
    """cuDNN attention builds a plan for each new shape. Here every step has the same shapes, so it pays only once."""

    micro_batch: int
    checkpointing: bool = False
    autocast: bool = True
    cudnn: bool = True

    def __str__(self) -> str:
        notes = {"checkpointed": self.checkpointing, "no autocast": not self.autocast, "no cuDNN": not self.cudnn}
        return ", ".join([f"micro-batches of {self.micro_batch}", *(note for note in notes if notes[note])])


@dataclass(frozen=True)
class Baseline:
    """`model` is a stock one. Each trainer patches a copy of it that shares its weights."""

    model: Any
    adapters: dict[str, Any]
    rollouts: Sequence[Experience]

    def fastest(self, micro_batches: Sequence[int]) -> Settings:
        """Tries the sizes, and on a GPU each other setting in turn. Checkpointing is for when no size fits."""
        seconds: dict[Settings, float] = {}

        def best(*candidates: Settings) -> Settings:
            seconds.update({each: self._trial(each) for each in candidates})
            return min(seconds, key=seconds.__getitem__)

        chosen = best(*map(Settings, micro_batches))
        if seconds[chosen] == math.inf:
            chosen = best(*(Settings(size, checkpointing=True) for size in micro_batches))
        if sized(self.model.device.type == "cuda", True):
            chosen = best(replace(chosen, cudnn=False))
            chosen = best(replace(chosen, autocast=False))
        return chosen

    def steps(
        self, settings: Settings, memory: Sequence[bool], after_each: Callable[[bool], None] = lambda _: None
    ) -> list[Reading]:
        """One optimiser step for each entry of `memory`, from taking the rollouts to zeroing the gradient.

        `after_each` is given that entry. It runs inside TRL's loop and outside its time, so that two sides take turns.
        """
        meter = _Meter(self.model.device, settings, memory, after_each)
        with tempfile.TemporaryDirectory() as folder, meter.current:
            self.trainer(settings, len(memory), folder, meter).train()
        return meter.readings

    def trainer(self, settings: Settings, steps: int, folder: str, callback: TrainerCallback) -> GRPOTrainer:
        sampled = {
            "prompt_ids": [each.tokens[: each.prompt_length].tolist() for each in self.rollouts],
            "completion_ids": [each.tokens[each.prompt_length :].tolist() for each in self.rollouts],
            "logprobs": None,
        }
        arguments = GRPOConfig(
            output_dir=folder,
            max_steps=steps,
            learning_rate=0.0,
            num_generations=GROUP_SIZE,
            per_device_train_batch_size=settings.micro_batch,
            gradient_accumulation_steps=len(self.rollouts) // settings.micro_batch,
            gradient_checkpointing=settings.checkpointing,
            bf16=settings.autocast and self.model.dtype == torch.bfloat16,
            use_cpu=self.model.device.type == "cpu",
            router_aux_loss_coef=0.0,
            pad_to_multiple_of=None,
            logging_nan_inf_filter=False,
            logging_strategy="no",
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        warnings.filterwarnings("ignore", "You are using .rollout_func")
        trainer = GRPOTrainer(
            copy.deepcopy(self.model, {id(each): each for each in self.model.parameters()}),
            lambda **_: [each.reward for each in self.rollouts],
            arguments,
            Dataset.from_dict({"prompt": ["0"] * (steps * len(self.rollouts) // GROUP_SIZE)}),
            processing_class=build_tokenizer(),  # it knows 16 tokens, so decoding the completions costs little
            callbacks=[callback],
            peft_config=LoraConfig(task_type="CAUSAL_LM", **self.adapters),
            rollout_func=lambda *_: sampled,
        )
        trainer.remove_callback(PrinterCallback)
        return trainer

    def _trial(self, settings: Settings) -> float:
        """A GPU's first step compiles kernels, and does not count."""
        try:
            readings = self.steps(settings, [False] * (3 if self.model.device.type == "cuda" else 1))
            seconds = min(each.seconds for each in readings)
        except torch.OutOfMemoryError:
            seconds = math.inf
        gc.collect()
        print(f"TRL, {settings}: {duration(seconds) if seconds < math.inf else 'out of memory'}", file=sys.stderr)
        return seconds


class _Meter(TrainerCallback):
    def __init__(
        self, device: torch.device, settings: Settings, memory: Sequence[bool], after_each: Callable[[bool], None]
    ) -> None:
        self.readings: list[Reading] = []
        self.current = ExitStack()
        self._device, self._settings, self._memory, self._after_each = device, settings, memory, after_each

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        # Our trainer turns cuDNN attention off for the whole process.
        self.current.enter_context(sdpa_kernel(_BESIDES_CUDNN + [SDPBackend.CUDNN_ATTENTION] * self._settings.cudnn))
        self.readings.append(self.current.enter_context(measuring(self._device, self._memory[len(self.readings)])))

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.current.close()
        self._after_each(self._memory[len(self.readings) - 1])
