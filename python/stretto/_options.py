"""The types of a request's options and statistics. Written by scripts/update_options_page.py."""

from collections.abc import Sequence
from typing import Any, TypedDict


class Options(TypedDict, total=False):
    """docs/options.md describes them. None leaves one unset."""

    messages: Sequence[Any] | None
    prompt: str | None
    prompt_token_ids: Any
    id: Any
    max_tokens: int | None
    stop: str | Sequence[str] | None
    stop_token_ids: Any
    ignore_eos: bool | None
    skip_special_tokens: bool | None
    logprobs: bool | None
    top_logprobs: int | None
    prompt_logprobs: int | None
    draft_frames: bool | None
    prefill_step_size: int | None
    cache_salt: str | None
    enable_thinking: bool | None
    chat_template_kwargs: Any
    tools: Any
    tool_choice: Any
    parallel_tool_calls: bool | None
    response_format: Any
    regex: str | None
    choice: Any
    grammar: str | None
    structured_outputs: Any
    min_tokens: int | None
    thinking_budget: int | None
    continue_final_message: bool | None
    trust_control_tokens: bool | None
    add_special_tokens: bool | None
    max_soft_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Any
    seed: int | None
    draft_kind: str | None
    prediction: str | None
    draft_policy: str | None
    draft_block_size: int | None
    draft_tree_size: int | str | None
    draft_noise: float | None
    draft_lora: bool | None
    draft_threshold: float | None
    canvas: Any
    suffix: str | None
    logprob_token_ids: Any
    generation_mode: str | None
    block_length: int | None
    steps: int | None
    threshold: float | None
    editing_threshold: float | None
    max_post_steps: int | None
    eos_early_stop: bool | None
    sampler: str | None
    min_threshold: float | None
    sampling_scaling_factor: float | None
    num_to_transfer: int | None
    max_transfer_per_step: int | None
    ar_weight: float | None
    max_denoising_steps: int | None
    diffusion_sampler: str | None
    diffusion_threshold: float | None
    entropy_bound: float | None
    t_max: float | None
    t_min: float | None
    stability_threshold: int | None
    confidence_threshold: float | None
    diffusion_min_canvas_length: int | None
    diffusion_max_canvas_length: int | None
    diffusion_full_canvas: bool | None
    repeat_guard: int | None
    diffusion_unmasking_interval: int | None
    diffusion_turbo: bool | None
    turbo_topk: int | None
    turbo_monotone: bool | None
    turbo_compact: bool | None
    turbo_steps: int | None
    turbo_accept: str | None
    turbo_threshold: float | Sequence[float] | None
    turbo_quota: float | None
    turbo_window: int | None
    turbo_eos_early_stop: bool | None
    turbo_repair: bool | None
    turbo_repeat_guard: int | None


class Statistics(TypedDict, total=False):
    """docs/options.md says which of them each method gives."""

    method: str
    prompt_tokens: int
    cached_tokens: int
    generation_tokens: int
    total_tokens: int
    passes: int
    tokens_per_pass: float
    queue_time: float
    prompt_time: float
    generation_time: float
    prompt_tps: float
    generation_tps: float
    peak_memory: float
    draft_rounds: int
    draft_n: int
    draft_n_accepted: int
    draft_tokens_per_round: float
    draft_acceptance_rate: float
    draft_mean_drafts: float
    lookup_n: int
    lookup_n_accepted: int
    accepted_prediction_tokens: int
    rejected_prediction_tokens: int
    draft_lora: bool
    diffusion_blocks: int
    diffusion_generated_tokens: int
    diffusion_accepted_tokens: int
    diffusion_masked_rows_scored: int
    diffusion_denoise_nfe: int
    diffusion_post_block_nfe: int
    diffusion_mixed_ar_forwards: int
    diffusion_total_nfe: int
    diffusion_argmax_only_steps: int
    diffusion_confidence_steps: int
    diffusion_tokens_per_denoise_forward: float
    diffusion_edits: int
    diffusion_post_steps: int
    diffusion_sampler: str
    diffusion_min_threshold: float
    diffusion_sampling_scaling_factor: float
    diffusion_head_scoring: str
    diffusion_transformers_parity: bool
    diffusion_canvas_index: int
    diffusion_canvas_tokens: int
    diffusion_block_complete: bool
    diffusion_denoising_steps: int
    diffusion_work_tokens: int
    diffusion_head_tokens: int
    diffusion_canvas_tps: float
    diffusion_work_tps: float
    diffusion_steered: bool
