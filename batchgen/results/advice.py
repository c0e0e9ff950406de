"""Says what to do about each error code."""

REMEDIES = {
    "parse_error": "mend the lines, then: batchgen submit JOB --sync-input",
    "missing_field": "fill in the field, then: batchgen submit JOB --sync-input",
    "empty_prompt": "fill in the prompts, then: batchgen submit JOB --sync-input",
    "context_length": "raise engine.args.max_model_len, then: batchgen retry JOB --invalid",
    "bad_request": "mend them and --sync-input, or: batchgen retry JOB --invalid --param K=V",
    "server_error": "batchgen retry JOB",
    "rate_limited": "lower engine.max_concurrency, then: batchgen retry JOB",
    "timeout": "raise engine.request_timeout_s, then: batchgen retry JOB",
    "engine_crash": "give the engine more memory, then: batchgen retry JOB",
    "bad_output": "batchgen retry JOB --param max_tokens=N",
}
