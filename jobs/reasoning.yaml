# The model's thinking goes to the reasoning column, and its answer to text.
input: data/tickets.jsonl
model: Qwen/Qwen3-0.6B
request:
  prompt: "What should we do first about this ticket? {{ body }}"
  params:
    max_tokens: 2048
    chat_template_kwargs: {enable_thinking: true}
engine:
  args: {reasoning_parser: qwen3, max_model_len: 4096}
output: ../out/reasoning
