input: data/parcels.jsonl
model: Qwen/Qwen2.5-0.5B-Instruct
request:
  program: tool_loop:answer
  params: {temperature: 0, max_tokens: 128}
engine:
  args: {enable_auto_tool_choice: true, tool_call_parser: hermes}
output: ../out/tool-loop
