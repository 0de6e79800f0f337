"""How a run is divided over its ranks, and why a division cannot work. Nothing here needs a process group."""

from importlib.metadata import version
from typing import Any, NamedTuple

from replay.errors import ReplayError
from replay.rollouts.formats.arrays import ModelShape
from replay.scoring.split import why_not_split
from trainers.config.schema import Config

# The other styles of a plan divide matrices among ranks that share a batch, and these ranks do not.
_EXPERT_STYLES = {"grouped_gemm", "ep_dispatch_experts"}


class Layout(NamedTuple):
    """Expert groups and sequence groups are both runs of consecutive ranks, and neither limits the other."""

    ranks: int = 1
    experts: int = 1
    sequence: int = 1
    is_sharded: bool = False

    @property
    def data(self) -> int:
        """How many different micro-batches run at a time."""
        return self.ranks // self.sequence


def layout_of(config: Config, ranks: int, launcher_shards: bool = False) -> Layout:
    """The layout that the settings ask for. `launcher_shards`: whether accelerate's config says FSDP."""
    settings = config.parallel
    for name, size in (("experts", settings.experts), ("sequence", settings.sequence)):
        if ranks % size:
            raise ReplayError(
                f"parallel.{name}={size} must divide the number of ranks, which is {ranks}. "
                "Change it, or the launcher's --num_processes."
            )
    if settings.shard is False and (settings.experts > 1 or launcher_shards):
        asker = "parallel.experts" if settings.experts > 1 else "the launcher's FSDP"
        raise ReplayError(f"parallel.shard=false keeps a whole model on each rank, and {asker} divides it. Drop one.")
    if settings.sequence > 1 and config.replay.layout == "padded":
        raise ReplayError("parallel.sequence divides packed rows, which replay.layout=padded rules out. Drop one.")
    by_default = launcher_shards or settings.experts > 1 or settings.sequence > 1
    is_sharded = ranks > 1 and (by_default if settings.shard is None else settings.shard)
    return Layout(ranks, settings.experts, settings.sequence, is_sharded)


def check_layout(layout: Layout, config: Config, model_config: Any, name: str | None = None) -> None:
    """Refuse a layout that the model cannot have, going by its transformers config. `name` is the policy's if unset."""
    name = name or config.model.name
    if layout.experts > 1 and (reason := why_no_expert_groups(layout, model_config)):
        raise ReplayError(f"{name} cannot train with parallel.experts={layout.experts}: {reason}.")
    if layout.sequence > 1 and (reason := why_not_split(model_config, layout.sequence, config.model.attention)):
        raise ReplayError(f"{name} cannot train with parallel.sequence={layout.sequence}: {reason}.")
    if layout.is_sharded and (reason := _why_no_shards(layout, config, model_config)):
        raise ReplayError(f"{name} cannot be sharded over {layout.ranks} ranks: {reason}.")


def why_no_expert_groups(layout: Layout, model_config: Any) -> str | None:
    import transformers
    from transformers.distributed import DistributedConfig

    if not (experts := _stored_experts(model_config)):
        return "it has no experts. parallel.shard=true shards a dense model"
    if experts % layout.ranks:
        return f"its {experts} experts cannot be stored evenly on {layout.ranks} ranks. Use a number that divides them"
    if not hasattr(DistributedConfig, "ep_size"):
        return (
            f"that needs DistributedConfig.ep_size, which transformers 5.27 has and {transformers.__version__} lacks. "
            "Upgrade it, or use parallel.shard=true"
        )
    if set((model_config.get_text_config().base_model_ep_plan or {}).values()) != _EXPERT_STYLES:
        return "transformers has no plan to send tokens to this family's experts. parallel.shard=true needs none"
    return None


def _why_no_shards(layout: Layout, config: Config, model_config: Any) -> str | None:
    if config.model.lora.rank and [int(part) for part in version("peft").split(".")[:2]] < [0, 22]:
        return f"adapters on sharded weights need peft 0.22, and this is {version('peft')}"
    if getattr(model_config, "quantization_config", None):
        return "its weights are quantised. Use a checkpoint in bf16 or fp32"
    experts = _stored_experts(model_config)
    if experts and -(-experts // layout.ranks) * (layout.ranks - 1) >= experts:
        return f"some rank would hold none of its {experts} experts. Use a number of ranks that divides {experts}"
    return None


def _stored_experts(model_config: Any) -> int:
    """Without LongCat's identity experts, which have no weights."""
    return (ModelShape.of(model_config).experts or 0) - getattr(model_config, "zero_expert_num", 0)
