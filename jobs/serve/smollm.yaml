# batchgen serve jobs/serve/smollm.yaml --state out/service
model: HuggingFaceTB/SmolLM2-135M-Instruct
request:
  params: {max_tokens: 256}  # for requests that set no limit
engine:
  args: {max_model_len: 2048}
