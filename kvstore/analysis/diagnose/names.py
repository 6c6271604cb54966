"""The metrics of vLLM, its kvstore connector and the shards that a diagnosis reads."""

RUNNING = "vllm:num_requests_running"
WAITING = "vllm:num_requests_waiting"
WAITING_BY_REASON = "vllm:num_requests_waiting_by_reason"
FETCHING = "vllm:num_requests_kv_fetch_by_stage"
KV_USAGE = "vllm:kv_cache_usage_perc"  # from 0 to 1, despite its name
EARLIER_KV_USAGE = "vllm:gpu_cache_usage_perc"
CACHE_CONFIG = "vllm:cache_config_info"
PREEMPTIONS = "vllm:num_preemptions_total"
PROMPT_TOKENS = "vllm:prompt_tokens_by_source_total"
GENERATED_TOKENS = "vllm:generation_tokens_total"
CONNECTOR_QUERIES = "vllm:external_prefix_cache_queries_total"
REQUESTS = "vllm:e2e_request_latency_seconds_count"
REQUEST_S = "vllm:e2e_request_latency_seconds_sum"
QUEUE_S = "vllm:request_queue_time_seconds_sum"
PREFILL_S = "vllm:request_prefill_time_seconds_sum"
DECODE_S = "vllm:request_decode_time_seconds_sum"
STEPS = "vllm:iteration_tokens_total_count"
STEP_TOKENS = "vllm:iteration_tokens_total_sum"

HIT_TOKENS = "vllm:kvstore_hit_tokens_total"
SAVED_TOKENS = "vllm:kvstore_saved_tokens_total"
TIME_SAVED = "vllm:kvstore_time_saved_seconds_total"
TIME_LOST = "vllm:kvstore_time_lost_seconds_total"
FALLBACKS = "vllm:kvstore_fallbacks_total"
DROPPED_SAVES = "vllm:kvstore_dropped_saves_total"
TOKENS_BY_CAUSE = "vllm:kvstore_prompt_tokens_total"

CAPACITY = "kvstore_capacity_bytes"
WRITTEN = "kvstore_written_bytes_total"
LOOKUP_HITS = "kvstore_lookup_hit_blocks_total"
LOOKUP_MISSES = "kvstore_lookup_miss_blocks_total"
EVICTED = "kvstore_evicted_blocks_total"
READ = "kvstore_read_bytes_total"
LOWER_CAPACITY = "kvstore_tier_capacity_bytes"
LOWER_EVICTED = "kvstore_tier_evicted_blocks_total"
LOWER_READ = "kvstore_tier_read_bytes_total"

METRICS = [
    EARLIER_KV_USAGE,
    *(RUNNING, WAITING, WAITING_BY_REASON, FETCHING, KV_USAGE, CACHE_CONFIG, PREEMPTIONS),
    *(PROMPT_TOKENS, GENERATED_TOKENS, CONNECTOR_QUERIES, STEPS, STEP_TOKENS),
    *(REQUESTS, REQUEST_S, QUEUE_S, PREFILL_S, DECODE_S),
    *(HIT_TOKENS, SAVED_TOKENS, TIME_SAVED, TIME_LOST, FALLBACKS, DROPPED_SAVES),
    TOKENS_BY_CAUSE,
    *(CAPACITY, WRITTEN, LOOKUP_HITS, LOOKUP_MISSES, EVICTED, READ),
    *(LOWER_CAPACITY, LOWER_EVICTED, LOWER_READ),
]
