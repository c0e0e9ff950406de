# Every answer is a call of the tool, in the response column.
input: data/tickets.jsonl
model: Qwen/Qwen3-0.6B
request:
  prompt: "Route this ticket: {{ body }}"
  params:
    temperature: 0
    max_tokens: 64
    chat_template_kwargs: {enable_thinking: false}
    tool_choice: {type: function, function: {name: route}}
    tools:
      - type: function
        function:
          name: route
          strict: true  # holds the arguments to the schema
          parameters:
            type: object
            properties:
              team: {enum: [billing, delivery]}
            required: [team]
            additionalProperties: false
engine:
  args: {enable_auto_tool_choice: true, tool_call_parser: hermes, max_model_len: 2048}
output: ../out/tool-calls
