"""Every setting of a training run. Imports nothing heavy, so that `--help` and typos answer at once."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from replay.io import MAX_RECORD_BYTES
from replay.samplers.config import SamplerConfig
from replay.settings import Section

Beta = Annotated[float, Field(ge=0, lt=1)]
LossPart = str | dict[str, Any]


class LoraConfig(Section):
    """Train low-rank adapters on a frozen model."""

    rank: int = Field(default=0, ge=0)
    """0 trains the whole model, on fp32 master weights."""
    alpha: float = Field(default=32.0, gt=0)
    """Adapters are scaled by alpha / rank."""
    target_modules: list[str] | None = None
    """Names of the modules to adapt. Unset: every linear layer but the head and the routers."""
    target_parameters: list[str] = Field(default_factory=list)
    """Names of bare parameters to adapt, such as the fused `experts.gate_up_proj`."""

    @model_validator(mode="after")
    def _targets_need_a_rank(self) -> Self:
        if not self.rank and (self.target_modules or self.target_parameters):
            raise ValueError("model.lora has targets but rank 0, which trains the whole model. Set model.lora.rank")
        return self


class ModelConfig(Section):
    """The policy."""

    name: str | None = None
    """A hub name or a local folder. Unset: the quick start builds a small MoE and a task for it."""
    revision: str | None = None
    """A branch, tag or commit on the hub."""
    trust_remote_code: bool = False
    """Run the Python files that come with the model."""
    dtype: Literal["auto", "bfloat16", "float32"] = "auto"
    """Of the forward pass. auto is bfloat16 where the hardware has it, and otherwise float32."""
    attention: str | None = None
    """transformers' `attn_implementation`, such as sdpa or flash_attention_2."""
    gradient_checkpointing: bool = False
    """Recompute each layer in the backward pass, to save memory."""
    freeze_router: bool = False
    """Leave the routers' weights as they are."""
    lora: LoraConfig = Field(default_factory=LoraConfig)


class DataConfig(Section):
    """Prompts to sample from, or rollouts that were sampled earlier."""

    rollouts: str | None = None
    """Recorded rollouts: anything that `replay.load` opens. With these, nothing is sampled."""
    logprob_kind: Literal["raw", "tempered", "processed"] | None = None
    """The kind of logprob in the recorded rollouts, where they do not settle it themselves."""
    sampled_with: dict[str, Any] | None = None
    """Sampling settings of recorded rollouts that lack their request, such as {temperature: 0.7}."""
    max_record_bytes: int = Field(default=MAX_RECORD_BYTES, ge=1)
    """A recorded rollout or a line of a prompt file that is larger than this, once decompressed, is refused."""
    prompts: str | None = None
    """A data set: a hub name, a saved folder, or a JSON, JSONL, CSV, TSV or Parquet file."""
    subset: str | None = None
    """The data set's configuration name on the hub."""
    split: str = "train"
    """Of a data set that has several."""
    prompt_column: str = "prompt"
    """Holds text or a list of chat messages. The other columns go to the reward and the environment."""
    answer_column: str | None = Field(default=None, min_length=1)
    """What rewards get as `answer`: a column, or a dotted path such as reward_model.ground_truth. Unset: `answer`."""
    chat: bool = False
    """Send a text prompt as a user message, through the chat template."""
    system_prompt: str | None = None
    """Put before chat prompts that have none."""
    template_options: dict[str, Any] = Field(default_factory=dict)
    """Keywords for the chat template, such as {enable_thinking: false}."""
    shuffle: bool = True
    """Take a new order in each pass over the data."""


class RolloutConfig(Section):
    """What one step samples."""

    groups: int = Field(default=32, ge=1)
    """Prompts in a step, over all ranks."""
    group_size: int = Field(default=8, ge=2)
    """Completions sampled for each prompt."""
    max_new_tokens: int = Field(default=512, ge=1)
    """Longest reply, in each turn."""
    temperature: float = Field(default=1.0, ge=1e-5)
    """Divides the logits."""
    top_k: int = Field(default=50, ge=0)
    """Keep this many tokens; 0 keeps all. vLLM records a support only with top-k on."""
    top_p: float = Field(default=0.95, gt=0, le=1)
    """Keep the likeliest tokens that reach this mass."""
    min_p: float = Field(default=0.0, ge=0, le=1)
    """Keep tokens at least this likely, relative to the likeliest."""
    stop: list[Annotated[str, Field(min_length=1)]] = Field(default_factory=list)
    """Strings that end a reply, and stay in it."""
    tools: list[str] | None = None
    """`module:function` each. A row's `tools` column chooses among them, or brings JSON schemas."""
    environment: str | None = None
    """`module:Class` with one object an episode, or `module:function` that answers each reply."""
    agent: str | None = None
    """`module:function` that plays an episode through OpenAI's API at `base_url`, and returns its reward."""
    environment_timeout: float | None = Field(default=600.0, gt=0)
    """Seconds that one call of a tool, the environment or the agent may take. Past that it is counted. null: never."""
    max_turns: int = Field(default=4, ge=1)
    """Most replies in an episode with tools or an environment."""
    max_result_characters: int = Field(default=16384, ge=1)
    """A tool's result is cut to this length, and the model is told so."""
    response_template: str | dict[str, Any] | None = None
    """How tool calls are read: granite, qwen, qwen_xml, or a template of transformers or its JSON file."""
    history: Literal["append", "render"] = "append"
    """append keeps earlier turns as they were sampled. render shows them as the chat template would in deployment."""
    concurrency: int | None = Field(default=None, ge=1)
    """Most episodes under way on one rank. Unset: all of a step's."""
    lockstep: bool = False
    """Take turns together, with sync tools and environments on the main thread, one call at a time."""
    resample_rounds: int = Field(default=0, ge=0)
    """How often a group whose rewards are all equal is replaced with one from another prompt."""
    mask_truncated: bool = False
    """Give no loss to completions that were cut off by length. Their rewards still count in the group."""


class RewardConfig(Section):
    """What a completion is worth."""

    functions: list[str] | None = Field(default=None, min_length=1)
    """`module:function` each, as TRL calls them. Unset: recorded rewards, or else `trainers.tasks.maths:correct`."""
    weights: list[float] | None = None
    """One for each function. Unset: a plain sum."""
    timeout: float | None = Field(default=600.0, gt=0)
    """Seconds that one call of a reward function may take. Past that its sample is dropped and counted. null: never."""

    @model_validator(mode="after")
    def _one_weight_each(self) -> Self:
        if self.weights is not None and len(self.weights) != len(self.functions or ()):
            raise ValueError("give one of reward.weights for each of reward.functions")
        return self


class ReplayConfig(Section):
    """What the training forward pass takes over from the sampler."""

    routes: bool = True
    """Force the experts that the sampler recorded (R3)."""
    trainer_routes: bool = False
    """Where none are forced, record the trainer's experts before the step's updates and force those (R2)."""
    support: bool = True
    """Restrict the softmax to the tokens that the sampler could have drawn."""
    rebuild_support: bool = False
    """Where sampling was truncated and no support recorded, rebuild it from the trainer's logits."""
    layout: Literal["auto", "padded", "packed", "shared"] = "auto"
    """How a micro-batch is laid out for the model."""


class LossConfig(Section):
    """The policy loss: a preset of `replay.losses.Recipe`. A key left unset keeps the preset's value."""

    preset: str = "ppo"
    """A name from `replay.losses.PRESETS`, such as grpo, dapo, gspo, cispo, tis, icepop or score_centering."""
    objective: LossPart | None = None
    """A name, `module:function`, or settings, as in {clip_high: 0.28} or {name: reinforce}."""
    weight: LossPart | None = None
    """The importance weight, as in {name: truncate, high: 2}. `none` removes the preset's."""
    reject: list[LossPart] | None = None
    """Rejection rules, as in [{name: veto, low: 1e-4}, {name: stale, max_age: 4}]."""
    shrink_denominator: bool | None = None
    """Take rejected tokens out of the denominators."""
    centering: bool | None = None
    """Score centering. The sampler must record the logprobs of each support's members."""
    estimate_old: bool | None = None
    """Interpolate the old logprobs from each token's age, in place of a pass."""
    aggregation: str | None = None
    """How token losses are averaged, such as token-mean or seq-mean-token-mean."""
    max_length: int | None = None
    """What seq-mean-token-sum-norm divides by. Unset: rollout.max_new_tokens."""
    advantages: str | None = None
    """How a reward is compared with its group: grpo, dr_grpo, rloo, reward (not at all) or `module:function`."""
    anchor: Literal["auto", "old"] = "auto"
    """old takes the ratio against the trainer before the step. auto does so only when a weight needs it."""
    kl: dict[str, Any] | None = None
    """A penalty for leaving the reference, as in {coef: 0.01, estimator: k3}. `over` defaults to vocabulary."""
    reference: str | None = None
    """A hub name or folder of the reference model. Unset: model.name."""
    ratio_penalty: float | None = None
    """Coefficient of the squared log ratio."""
    entropy_bonus: float | None = None
    """Coefficient of the entropy."""
    load_balancing: float = Field(default=0.0, ge=0)
    """Coefficient of the routers' load-balancing loss, a mean over sequences."""


class BatchConfig(Section):
    """How a step's rollouts become updates."""

    minibatches: int = Field(default=1, ge=1)
    """Optimiser updates that a step's groups are divided over."""
    epochs: int = Field(default=1, ge=1)
    """Passes over a step's rollouts."""
    micro_tokens: int = Field(default=8192, ge=1)
    """Most slots, prompts and padding included, in one forward pass on one rank. Changes memory, never the gradient."""
    skip_idle: bool = True
    """Do not run sequences that cannot change the gradient. The model's metrics then cover only the others."""


class ParallelConfig(Section):
    """How the model and its passes are divided over the ranks. None of these changes the gradient."""

    shard: bool | None = None
    """Split weights and optimiser over all ranks. Unset: if a setting below is above 1, or the launcher says FSDP."""
    experts: int = Field(default=1, ge=1)
    """Ranks that divide each layer's experts and send each other tokens. Keep them on one host."""
    sequence: int = Field(default=1, ge=1)
    """Ranks that run one micro-batch together, each with a part of its tokens."""


class OptimizerConfig(Section):
    """The optimiser and its schedule, which moves once a step."""

    name: Literal["adamw", "sgd"] = "adamw"
    """sgd has no momentum."""
    lr: float = Field(default=1e-6, ge=0)
    """Peak learning rate."""
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    """Of AdamW."""
    eps: float = Field(default=1e-8, gt=0)
    """Of AdamW."""
    weight_decay: float = Field(default=0.0, ge=0)
    """Applies to every trained parameter."""
    max_grad_norm: float | None = Field(default=1.0, gt=0)
    """Clip the gradient to this norm. null: never."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """After the warm-up. linear and cosine fall towards 0 at the end of the run."""
    warmup_steps: int = Field(default=0, ge=0)
    """Steps over which the rate rises to its peak."""


class EvaluationConfig(Section):
    """Reward on held-out prompts: before the first step, periodically, and after the last."""

    prompts: str | None = None
    """A data set with the columns of `data.prompts`. Unset: no evaluation."""
    split: str = "test"
    """Of a data set that has several."""
    every: int = Field(default=20, ge=1)
    """Steps between evaluations."""
    max_prompts: int = Field(default=256, ge=1)
    """Use the first so many."""
    samples: int = Field(default=1, ge=1)
    """Completions for each prompt."""
    temperature: float | None = Field(default=None, ge=0)
    """0 is greedy. Unset: as in training."""
    pass_at: list[Annotated[int, Field(ge=1)]] | None = Field(default=None, min_length=1)
    """Each k for which to report pass@k. Unset: the powers of two, and evaluation.samples."""
    pass_reward: float = 1.0
    """The least reward with which an episode passes."""

    @model_validator(mode="after")
    def _enough_samples(self) -> Self:
        if self.pass_at and max(self.pass_at) > self.samples:
            raise ValueError(f"pass@{max(self.pass_at)} needs that many evaluation.samples, not {self.samples}")
        return self


class CheckConfig(Section):
    """The comparison of sampler and trainer before the first step and after each weight push."""

    samples: int = Field(default=8, ge=0)
    """Sequences compared, over all ranks. 0 turns the check off."""
    max_new_tokens: int = Field(default=32, ge=1)
    """Length of the completions that are sampled for it."""
    max_gap: float | None = Field(default=None, gt=0)
    """Stop above this mean absolute logprob gap. Unset: 0.15, or 1 for an int8 or int4 embedded sampler."""
    max_growth: float | None = Field(default=4.0, gt=1)
    """Stop when a server's gap is this many times its first, and above 0.03. null: never."""
    summary: bool = False
    """End the run with a table of mismatch with and without each replay."""


class CheckpointConfig(Section):
    """What is kept. A run is always saved when it ends, be it by a signal or a failed check."""

    every: int = Field(default=50, ge=1)
    """Steps between checkpoints."""
    keep: int = Field(default=2, ge=1)
    """How many of the newest stay on disk."""
    rollouts_every: int = Field(default=0, ge=0)
    """Steps between saving a step's rollouts, for `replay doctor`. 0: never."""


class WandbConfig(Section):
    """Weights & Biases. metrics.jsonl is written either way."""

    mode: Literal["auto", "offline", "disabled"] = "auto"
    """auto follows WANDB_MODE, and logs offline when there is no login."""
    project: str = "replay-rl"
    """Created if need be."""
    entity: str | None = None
    """A user or a team. Unset: the login's default."""
    name: str | None = None
    """Of the run. Unset: that of the output folder."""


class Config(Section):
    """The run as a whole."""

    output_dir: Path | None = None
    """Must be new or empty unless resuming. Unset: a new folder under runs/."""
    resume: bool = False
    """Continue from the newest checkpoint in output_dir, or start there if it has none."""
    steps: int = Field(default=100, ge=0)
    """Rollout batches to train on. Also the last policy version. 0 only evaluates."""
    seed: int = Field(default=0, ge=0)
    """Decides data order, samples and new weights."""
    cpu_threads: Annotated[int, Field(ge=1)] | Literal["all"] | None = None
    """Torch's threads in each process; `all` shares out the cores. Unset: the launcher's choice, usually 1."""
    model: ModelConfig = Field(default_factory=ModelConfig)
    data: DataConfig = Field(default_factory=DataConfig)
    rollout: RolloutConfig = Field(default_factory=RolloutConfig)
    sampler: SamplerConfig = Field(default_factory=SamplerConfig)
    reward: RewardConfig = Field(default_factory=RewardConfig)
    replay: ReplayConfig = Field(default_factory=ReplayConfig)
    loss: LossConfig = Field(default_factory=LossConfig)
    batch: BatchConfig = Field(default_factory=BatchConfig)
    parallel: ParallelConfig = Field(default_factory=ParallelConfig)
    optimizer: OptimizerConfig = Field(default_factory=OptimizerConfig)
    evaluation: EvaluationConfig = Field(default_factory=EvaluationConfig)
    check: CheckConfig = Field(default_factory=CheckConfig)
    checkpoint: CheckpointConfig = Field(default_factory=CheckpointConfig)
    wandb: WandbConfig = Field(default_factory=WandbConfig)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        data, rollout = self.data, self.rollout
        if self.resume and self.output_dir is None:
            raise ValueError("resume=true needs the output_dir of the run to continue")
        if data.rollouts and data.prompts:
            raise ValueError("set data.rollouts or data.prompts, not both")
        if self.model.name is None and (data.rollouts or data.prompts or self.evaluation.prompts):
            raise ValueError("set model.name: the quick start's model knows only its own task")
        if not self.steps and (self.resume or (self.model.name is not None and not self.evaluation.prompts)):
            raise ValueError("steps=0 evaluates model.name on evaluation.prompts. Set both, and do not resume")
        if self.steps and self.model.name is not None and not (data.rollouts or data.prompts):
            raise ValueError("set data.prompts to sample, or data.rollouts to train on recorded rollouts")
        if data.rollouts and (self.evaluation.prompts or rollout.environment or rollout.resample_rounds):
            raise ValueError(
                "evaluation.prompts, rollout.environment and rollout.resample_rounds need a sampler, "
                "and data.rollouts has none"
            )
        if data.rollouts and (rollout.tools is not None or rollout.agent or rollout.stop):
            raise ValueError("rollout.tools, rollout.agent and rollout.stop need a sampler, and data.rollouts has none")
        if rollout.agent and (rollout.tools is not None or rollout.environment or rollout.lockstep):
            raise ValueError("rollout.agent runs its own loop. Unset rollout.tools, .environment and .lockstep")
        if not data.rollouts and self.sampler.kind == "embedded" and self.sampler.server.url:
            raise ValueError("the embedded sampler uses no sampler.server.url. Set sampler.kind, or the url to null")
        if self.sampler.schedule == "continuous" and (data.rollouts or rollout.lockstep):
            raise ValueError("sampler.schedule=continuous goes with neither data.rollouts nor rollout.lockstep")
        if self.batch.minibatches > rollout.groups:
            raise ValueError(f"batch.minibatches cannot exceed rollout.groups, which is {rollout.groups}")
        return self
