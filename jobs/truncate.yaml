# A prompt loses its middle until max_tokens fits behind it, and its row has prompt_truncated.
input: data/tickets.jsonl
model: HuggingFaceTB/SmolLM2-135M-Instruct
request:
  prompt: "Summarise these messages.\n{{ (body ~ ' ') * 50 }}\nUse one line."
  on_overflow: truncate
  params: {temperature: 0, max_tokens: 8}
engine:
  args: {max_model_len: 256}
output: ../out/truncate
